#include "program/single_pass.h"

#include <algorithm>

#include "program/device_code.h"
#include "program/rewrites.h"
#include "support/memo.h"

namespace singe {
namespace {

constexpr size_t kMostReductions = 4;
constexpr int kMostStateBytes = 64;  // of all of them, for one result

NodeId behind(const Program& program, NodeId id, Op op) {
  return program.nodes[id].op == op ? program.nodes[id].args[0] : id;
}

std::optional<NodeId> base_of_square(const Program& program, const Node& node) {
  const Node& exponent = program.nodes[behind(program, node.args[1], Op::cast)];
  const bool squares = node.op == Op::mul
                           ? node.args[0] == node.args[1]
                           : node.op == Op::pow_number && exponent.op == Op::constant &&
                                 constant_value(exponent) == 2;
  return squares ? std::optional(node.args[0]) : std::nullopt;
}

bool is_mean_of(const Node& node, NodeId values, DimMask dims) {
  return node.op == Op::mean && node.args[0] == values && node.payload == dims;
}

// Deviations are the same if the values were centred before.
NodeId combined_values(const Program& program, const Node& reduction) {
  const std::optional<Deviations> deviations = deviations_of(program, reduction);
  if (!deviations) return reduction.args[0];
  const Node& values = program.nodes[deviations->values];
  const bool is_centred =
      values.op == Op::sub && is_mean_of(program.nodes[behind(program, values.args[1], Op::detach)],
                                         values.args[0], reduction.payload);
  return is_centred ? values.args[0] : deviations->values;
}

bool have_input_in_common(const Program& program, const Dependencies& a, const Dependencies& b) {
  return std::ranges::any_of(a.inputs, [&](int input) {
    return program.inputs[input].kind == Kind::tensor && std::ranges::count(b.inputs, input);
  });
}

bool fit_one_kernel(const Program& program, std::span<const int> reductions) {
  if (reductions.size() == 1) return true;
  if (reductions.empty() || reductions.size() > kMostReductions) return false;
  const DimMask dims = program.node_of(program.reductions[reductions[0]]).payload;
  int bytes = 0;
  for (const int index : reductions) {
    const Node& node = program.node_of(program.reductions[index]);
    if (node.payload != dims || !combines_in_rows(program, node)) return false;
    bytes += std::max(combiner_of(program, node, 0, true).state_bytes, 8);
  }
  return bytes <= kMostStateBytes;
}

const Program& prologue_of(const Program& program, std::span<const int> reductions) {
  Program prologue = program;
  prologue.outputs.clear();
  for (const int index : reductions) {
    const NodeId values = combined_values(program, program.node_of(program.reductions[index]));
    add_output(prologue, values, in_register(program.nodes[values].dtype));
  }
  for (const ProgramOutput& output : program.outputs) {
    if (is_mapped(output)) add_output(prologue, output.node, output.dtype);
  }
  return intern(std::move(prologue));
}

const Program& epilogue_of(const Program& program, std::span<const int> reductions) {
  const NodeId count = reductions.size();
  Program epilogue;
  for (const int index : reductions) {
    const DType dtype = in_register(program.node_of(program.reductions[index]).dtype);
    epilogue.nodes.push_back({Op::input, dtype, {}, epilogue.inputs.size()});
    epilogue.inputs.push_back({dtype, Kind::tensor});
  }
  for (Node node : program.nodes) {
    for (int a = 0; a < traits(node.op).arity; ++a) node.args[a] += count;
    epilogue.nodes.push_back(node);
  }
  for (NodeId input = 0; input < count; ++input) {
    Node& reduction = epilogue.nodes[program.reductions[reductions[input]].node + count];
    reduction = {Op::cast, reduction.dtype, {input}};
  }
  for (const ProgramOutput& output : program.outputs) {
    if (!is_mapped(output)) add_output(epilogue, output.node + count, output.dtype);
  }
  return intern(std::move(epilogue));
}

}  // namespace

std::optional<Deviations> deviations_of(const Program& program, const Node& reduction) {
  if (reduction.op != Op::sum && reduction.op != Op::mean) return std::nullopt;
  const std::optional<NodeId> base = base_of_square(program, program.nodes[reduction.args[0]]);
  if (!base) return std::nullopt;
  const Node& centred = program.nodes[*base];
  if (centred.op != Op::sub ||
      !is_mean_of(program.nodes[centred.args[1]], centred.args[0], reduction.payload))
    return std::nullopt;
  return Deviations{centred.args[0], *base};
}

bool is_ready(const Program& program, int index) {
  const ProgramReduction& reduction = program.reductions[index];
  const std::vector<int>& needed = reduction.direct.reductions;
  if (needed.empty()) return true;
  // The first that deviations need is the mean of their values, unless those need another.
  const Node &own = program.node_of(reduction),
             &first = program.node_of(program.reductions[needed[0]]);
  return deviations_of(program, own) &&
         is_mean_of(first, combined_values(program, own), own.payload);
}

bool can_share_pass(const Program& program, std::span<const int> reductions) {
  const auto reads_with_first = [&](int index) {
    return have_input_in_common(program, program.reductions[reductions[0]].direct,
                                program.reductions[index].direct);
  };
  return fit_one_kernel(program, reductions) &&
         std::ranges::all_of(reductions.subspan(1), reads_with_first);
}

std::vector<int> finished_reductions(const Program& program) {
  std::vector<int> found;
  for (int index = 0; index < std::ssize(program.reductions); ++index) {
    const auto reads_it = [&](const ProgramOutput& output) {
      return is_finished(output) && std::ranges::count(output.direct.reductions, index);
    };
    if (std::ranges::any_of(program.outputs, reads_it)) found.push_back(index);
  }
  return found;
}

const std::optional<SinglePass>& as_single_pass(const Program& program) {
  static auto& memo = *new Memo<const Program*, std::optional<SinglePass>>;
  return memo.get(&program, [&]() -> std::optional<SinglePass> {
    const std::vector<int> reductions = finished_reductions(program);
    const auto fits = [](const ProgramOutput& one) { return is_mapped(one) || is_finished(one); };
    if (!fit_one_kernel(program, reductions) || !std::ranges::all_of(program.outputs, fits) ||
        !std::ranges::all_of(reductions, [&](int index) { return is_ready(program, index); }))
      return std::nullopt;
    const auto gains = [&](const ProgramOutput& output) {
      return !is_mapped(output) ||
             have_input_in_common(program, output.direct, program.reductions[reductions[0]].direct);
    };
    return SinglePass{
        reductions, &prologue_of(program, reductions), &epilogue_of(program, reductions),
        can_share_pass(program, reductions) && std::ranges::all_of(program.outputs, gains)};
  });
}

Combiner combiner_of(const Program& program, const Node& reduction, double order, bool wide_index) {
  const DType dtype = in_register(program.nodes[reduction.args[0]].dtype);
  const auto type = [&](std::string_view name) {
    return std::string(name).append("<").append(traits(dtype).device_type).append(">");
  };
  if (deviations_of(program, reduction))
    return {type(reduction.op == Op::mean ? "Variance" : "SquaredDeviations"), 4 * size_of(dtype)};
  return {type(combiner_name(reduction.op, order)), state_bytes(reduction.op, dtype, wide_index)};
}

}  // namespace singe
