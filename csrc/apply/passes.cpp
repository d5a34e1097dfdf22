// Programs that take several launches. Either their outputs go apart, or some of their values are
// hoisted: a launch computes those first, and the rest reads them as inputs.
#include <bit>
#include <functional>

#include "apply/launches.h"
#include "plan/planner.h"
#include "program/single_pass.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

using Groups = std::vector<std::vector<int>>;

int64_t elements_of(const Sizes& sizes) {
  return c10::multiply_integers(c10::asIntArrayRefUnchecked(sizes));
}

bool is_reduced(const Program& program, const Shapes& shapes, int output) {
  return program.outputs[output].finishes_reduction() ||
         !same_sizes(box_of(program, shapes, output), shapes.outputs[output]);
}

// Outputs go apart by their boxes. Those of one box go apart if they are reduced, unless one pass
// can finish them.
Groups split_outputs(const Program& program, const Shapes& shapes) {
  const bool has_one_box = shares_one_box(program, shapes);
  const auto can_join = [&](int output, const std::vector<int>& group) {
    if (!has_one_box)
      return same_sizes(box_of(program, shapes, output), box_of(program, shapes, group[0]));
    if (!is_reduced(program, shapes, output)) return !is_reduced(program, shapes, group[0]);
    std::vector<int> reductions;
    for (size_t at = 0; at <= group.size(); ++at) {
      const ProgramOutput& member = program.outputs[at < group.size() ? group[at] : output];
      if (!member.finishes_reduction()) return false;
      reductions.push_back(member.direct.reductions[0]);
    }
    return can_share_pass(program, reductions);
  };
  Groups groups;
  for (int output = 0; output < std::ssize(program.outputs); ++output) {
    const auto found = std::ranges::find_if(groups, std::bind_front(can_join, output));
    (found == groups.end() ? groups.emplace_back() : *found).push_back(output);
  }
  return groups;
}

template <class Test>
std::vector<int> reductions_where(const Program& program, Test test) {
  std::vector<int> found;
  for (int reduction = 0; reduction < std::ssize(program.reductions); ++reduction) {
    if (test(reduction)) found.push_back(reduction);
  }
  return found;
}

// Those that more than one of the groups needs.
std::vector<int> shared_reductions(const Program& program, const Groups& groups) {
  return reductions_where(program, [&](int reduction) {
    const auto needs_it = [&](const std::vector<int>& group) {
      return std::ranges::any_of(group, [&](int output) {
        return std::ranges::count(program.outputs[output].all.reductions, reduction) > 0;
      });
    };
    return std::ranges::count_if(groups, needs_it) > 1;
  });
}

// The reductions that stand in the way of one last pass which writes the elements and finishes the
// other reductions, as for the gradients of a norm. None if there can be no such pass.
std::vector<int> reductions_before_last_pass(const Application& application, const Shapes& shapes,
                                             c10::ArrayRef<Tensor> results) {
  const Program& program = *application.program;
  const std::vector<int> last = finished_reductions(program);
  if (!can_share_pass(program, last) || !shares_one_box(program, shapes)) return {};
  const auto is_last = [&](int reduction) { return std::ranges::count(last, reduction) > 0; };
  const auto reads_last = [&](const ProgramReduction& reduction) {
    return std::ranges::any_of(reduction.direct.reductions, is_last);
  };
  if (std::ranges::any_of(program.reductions, reads_last)) return {};
  for (int index = 0; const ProgramOutput& output : program.outputs) {
    const bool is_element = !is_reduced(program, shapes, index++) &&
                            std::ranges::none_of(output.all.reductions, is_last);
    if (!is_element && !is_finished(output)) return {};
  }
  // Only inputs that fit the box can be described over it.
  const Sizes& box = box_of(program, shapes, 0);
  const auto is_box = [&](const Sizes& argument) { return same_sizes(argument, box); };
  const Node& reduction = program.node_of(program.reductions[last[0]]);
  if (!std::ranges::all_of(shapes.reductions, is_box) ||
      !maps_well_while_reducing(describe_reducing(application, box, reduction, results)))
    return {};
  return reductions_where(program, std::not_fn(is_last));
}

// The first of `candidates`, and as many others as its pass can take along.
std::vector<NodeId> next_pass(const Program& program, const Shapes& shapes,
                              std::span<const int> candidates) {
  std::vector<int> taken = {candidates[0]};
  for (const int index : candidates.subspan(1)) {
    taken.push_back(index);
    if (!is_ready(program, index) || !can_share_pass(program, taken) ||
        !same_sizes(shapes.reductions[index], shapes.reductions[taken[0]]))
      taken.pop_back();
  }
  std::vector<NodeId> nodes;
  for (const int index : taken) nodes.push_back(program.reductions[index].node);
  return nodes;
}

// The dims of the largest tensor, fastest first, as bits.
c10::SmallVector<DimMask, 8> memory_order(const Application& application) {
  const auto size_of = [](const IValue* x) { return x->isTensor() ? x->toTensor().numel() : -1; };
  const auto largest = std::ranges::max_element(application.operands, {}, size_of);
  if (largest == application.operands.end() || !(*largest)->isTensor()) return {};
  const Tensor& tensor = (*largest)->toTensor();
  c10::SmallVector<DimMask, 8> dims;
  for (int dim = 0; dim < std::min<int>(tensor.dim(), 64); ++dim) {
    if (tensor.size(-1 - dim) > 1 && tensor.stride(-1 - dim) > 0) dims.push_back(DimMask(1) << dim);
  }
  std::ranges::stable_sort(dims, {},
                           [&](DimMask dim) { return tensor.stride(-std::bit_width(dim)); });
  return dims;
}

// Dense, with the dims of `order` first, so that it is read in whole packs beside that tensor.
Shape shape_in_order(const Sizes& sizes, c10::ArrayRef<DimMask> order) {
  Shape shape = dense_shape(sizes);
  SymInt stride = 1;
  DimMask left = varying_dims(sizes);
  const auto place = [&](DimMask dim) {
    if (!(left & dim)) return;
    shape.strides[sizes.size() - std::bit_width(dim)] = stride;
    stride *= size_along(sizes, dim);
    left ^= dim;
  };
  if (elements_of(sizes) == 0) return shape;
  std::ranges::for_each(order, place);
  while (left) place(left & -left);
  return shape;
}

// For each node, the dims along which all the outputs and reductions that read it are as large as
// `box`, once `values` are hoisted. Expanding it along those changes none of them.
std::vector<DimMask> dims_spanned_by_readers(const Program& program, const Shapes& shapes,
                                             const Sizes& box, const std::vector<NodeId>& values) {
  std::vector<DimMask> spanned(program.nodes.size(), ~DimMask(0));
  std::vector<bool> is_read(program.nodes.size());
  const auto read = [&](NodeId id, DimMask dims) { is_read[id] = true, spanned[id] &= dims; };
  const auto spanned_by = [&](const Sizes& sizes) {
    DimMask dims = 0;
    for (DimMask rest = varying_dims(sizes); rest; rest &= rest - 1) {
      const DimMask dim = rest & -rest;
      if (size_along(sizes, dim) == size_along(box, dim)) dims |= dim;
    }
    return dims;
  };
  for (int index = 0; const ProgramOutput& output : program.outputs)
    read(output.node, spanned_by(shapes.outputs[index++]));
  int reduction = program.reductions.size();
  for (NodeId id = program.nodes.size() - 1; id >= 0; --id) {
    const Node& node = program.nodes[id];
    reduction -= node.reduces();
    if (!is_read[id] || std::ranges::count(values, id)) continue;
    const DimMask dims = node.reduces() ? spanned_by(shapes.reductions[reduction]) : spanned[id];
    for (const NodeId argument : node.arguments()) read(argument, dims);
  }
  return spanned;
}

// Hoists `values`, each with the shape of the largest if that has all its dims and the readers of
// both span it. The elements then read them alike, and a pack need not end where a value for a
// group of channels does.
const Hoisted& hoist_alike(const Program& program, const std::vector<NodeId>& values,
                           const std::vector<DimMask>& dims, const std::vector<DimMask>& spanned) {
  static auto& memo = *new Memo<std::pair<const Hoisted*, std::vector<int>>, Hoisted>;
  std::vector<int> likes;
  for (const NodeId id : values) {
    int& like = likes.emplace_back(likes.size());
    for (int other = 0; dims[id] && other < std::ssize(values); ++other) {
      const DimMask own = dims[values[like]], wider = dims[values[other]];
      const bool is_spanned = (wider & spanned[id] & spanned[values[other]]) == wider;
      if (wider != own && (wider & own) == own && is_spanned) like = other;
    }
  }
  const Hoisted& plain = hoist(program, values);
  return memo.get(std::pair(&plain, likes), [&] {
    Program first = *plain.values.program;
    const std::vector<ProgramOutput> outputs = std::exchange(first.outputs, {});
    for (int at = 0; const ProgramOutput& output : outputs) {
      const NodeId like = outputs[likes[at++]].node;
      if (like != output.node)
        first.nodes.push_back({Op::expand, output.dtype, {output.node, like}});
      add_output(first, like != output.node ? first.nodes.size() - 1 : like, output.dtype);
    }
    return Hoisted{{&intern(std::move(first)), plain.values.sources}, plain.rest};
  });
}

// Hoists the values that many elements share and that no further pass over those elements goes
// into, such as a scale and a shift for each channel. Null if a launch for them would not save
// time.
const Hoisted* hoist_shared_values(const Application& application, const Shapes& shapes) {
  constexpr int64_t kFewestSharers = 16;
  // A launch takes about as long as a division for so many elements.
  constexpr int64_t kFewestElements = 1 << 23;

  const Program& program = *application.program;
  Sizes box;
  for (const auto* list : {&shapes.outputs, &shapes.reductions}) {
    for (const Sizes& sizes : *list) box = elements_of(sizes) >= elements_of(box) ? sizes : box;
  }
  std::vector<DimMask> of_inputs, dims;
  for (size_t input = 0; input < program.inputs.size(); ++input)
    of_inputs.push_back(varying_dims(input_sizes(application, input)));
  extend_varying_dims(program, of_inputs, dims);

  struct Origin {
    bool is_shared, needs_pass = false, is_slow = false;
    NodeId first_reduction = -1;
    bool has_two_reductions = false;
  };
  std::vector<Origin> origins;
  std::vector<NodeId> values;
  bool has_more_passes = false;
  for (NodeId id = 0; const Node& node : program.nodes) {
    Origin own = {elements_of(reduced(box, dims[id])) >= kFewestSharers};
    own.is_slow = traits(node.op).typing == Typing::kFloating && dims[id];
    own.needs_pass = node.reduces() && !origins[node.args[0]].is_shared;
    own.first_reduction = node.reduces() ? id : -1;
    for (const NodeId argument : node.arguments()) {
      const Origin& from = origins[argument];
      own.needs_pass |= from.needs_pass, own.is_slow |= from.is_slow;
      own.has_two_reductions |= from.has_two_reductions;
      if (from.first_reduction < 0) continue;
      if (own.first_reduction < 0) own.first_reduction = from.first_reduction;
      own.has_two_reductions |= own.first_reduction != from.first_reduction;
    }
    for (const NodeId argument : node.arguments()) {
      const Origin& from = origins[argument];
      if (own.is_shared || !from.is_shared) continue;
      has_more_passes |= from.needs_pass;
      if (!from.needs_pass && (from.is_slow || from.first_reduction >= 0) &&
          !std::ranges::count(values, argument))
        values.push_back(argument);
    }
    origins.push_back(own);
    ++id;
  }

  // What is the same all along a pack, or in a pass all along a row, is computed once for that.
  const auto order = memory_order(application);
  const DimMask fastest =
      order.empty() || has_more_passes || elements_of(box) < kFewestElements ? 0 : order[0];
  const auto pays = [&](NodeId id) { return origins[id].has_two_reductions || dims[id] & fastest; };
  if (std::ranges::none_of(values, pays)) return nullptr;
  return &hoist_alike(program, values, dims, dims_spanned_by_readers(program, shapes, box, values));
}

void launch_hoisted(Backend& backend, const Application& application, const Hoisted& hoisted,
                    c10::ArrayRef<Tensor> results) {
  const Application first = applying(hoisted.values, application.operands);
  const Shapes first_shapes(first);
  const auto order = memory_order(application);
  Tensors values;
  for (const ProgramOutput& output : first.program->outputs) {
    values.push_back(allocate(shape_in_order(first_shapes.outputs[values.size()], order),
                              scalar_type_of(output.dtype), results[0].device()));
  }
  launch(backend, first, first_shapes, values);

  const std::vector<IValue> arguments(values.begin(), values.end());
  auto operands = application.operands;
  for (const IValue& argument : arguments) operands.push_back(&argument);
  const Application rest = applying(hoisted.rest, operands);
  const Shapes shapes(rest);
  const Hoisted* shared = hoist_shared_values(rest, shapes);
  shared ? launch_hoisted(backend, rest, *shared, results) : launch(backend, rest, shapes, results);
}

// A destination that a later group still has to read is written last, from a temporary.
void launch_in_turn(Backend& backend, const Application& application, const Groups& groups,
                    c10::ArrayRef<Tensor> results) {
  std::vector<Application> parts;
  for (const std::vector<int>& group : groups)
    parts.push_back(applying(select(*application.program, group), application.operands));
  std::vector<std::pair<Tensor, Tensor>> deferred;
  for (size_t g = 0; g < groups.size(); ++g) {
    Tensors written;
    for (const int output : groups[g]) {
      const Tensor& result = results[output];
      const auto reads_it = [&](const Application& later) {
        return std::ranges::any_of(later.operands, [&](const IValue* operand) {
          return operand->isTensor() && may_share_memory(operand->toTensor(), result);
        });
      };
      const bool defers = std::any_of(parts.begin() + g + 1, parts.end(), reads_it);
      written.push_back(defers ? allocate_like(result) : result);
      if (defers) deferred.emplace_back(result, written.back());
    }
    launch(backend, parts[g], Shapes(parts[g]), written);
  }
  for (const auto& [destination, value] : deferred) copy_into(destination, value);
}

}  // namespace

void launch_in_passes(Backend& backend, const Application& application, const Shapes& shapes,
                      c10::ArrayRef<Tensor> results) {
  const Program& program = *application.program;
  const Groups groups = split_outputs(program, shapes);
  const auto hoist_next = [&](const std::vector<int>& candidates) {
    launch_hoisted(backend, application, hoist(program, next_pass(program, shapes, candidates)),
                   results);
  };
  if (groups.size() == 1) return hoist_next(reductions_where(program, [](int) { return true; }));
  const std::vector<int> before = reductions_before_last_pass(application, shapes, results);
  if (!before.empty() && next_pass(program, shapes, before).size() == before.size())
    return hoist_next(before);
  const std::vector<int> shared = shared_reductions(program, groups);
  shared.empty() ? launch_in_turn(backend, application, groups, results) : hoist_next(shared);
}

}  // namespace singe
