#include "program/derivative.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "program/algebra.h"
#include "program/gathers.h"
#include "program/partials.h"
#include "program/single_pass.h"
#include "support/memo.h"

namespace singe {
namespace {

// Whether a change of argument `which` changes the node.
bool follows(const Program& program, const Node& node, int which) {
  const bool is_parameter = which == 1 && (node.op == Op::expand || node.op == Op::norm);
  return traits(node.op).derivative && !is_parameter && is_in(node.dtype, kDifferentiable) &&
         is_in(program.nodes[node.args[which]].dtype, kDifferentiable) &&
         !(node.op == Op::where && which == 0);
}

// A new program that starts as a copy of another, and applies the rules of that one's nodes.
class Derivation {
 protected:
  explicit Derivation(const Program& program) : program_(program) {
    for (const ProgramInput& input : program.inputs) inputs_.push_back(builder_.input(input));
  }

  // Gradients and tangents stay in the computing type until they are stored.
  Value widened(Value value, NodeId like) {
    return builder_.cast(value, computed(program_.nodes[like].dtype));
  }

  Value partial(NodeId id, int which, Value g, std::function<Value()> count = nullptr) {
    const Node& node = program_.nodes[id];
    const std::span arguments = node.arguments();
    const Value a = values_[arguments[0]], b = values_[arguments[arguments.size() > 1]];
    return traits(node.op).derivative({g, a, b, values_[arguments.back()], values_[id],
                                       values_[arguments[which]], which == 0 ? b : a, which,
                                       which == 0, node.payload, std::move(count)});
  }

  const Program& program_;
  Builder builder_{DType::F64};
  std::vector<Value> inputs_, values_;
};

class Backward : Derivation {
 public:
  explicit Backward(const PullbackRequest& request)
      : Derivation(*request.program), request_(request), terms_(program_.nodes.size()) {
    for (const PullbackRequest::Input& input : request.inputs) input_dims_.push_back(input.varying);
    extend_varying_dims(program_, input_dims_, dims_);
    std::map<NodeId, Value> known;
    for (size_t o = 0; o < program_.outputs.size(); ++o) {
      const ProgramOutput& output = program_.outputs[o];
      const Value result = add_input({output.dtype, Kind::tensor}, dims_[output.node]);
      if (!request.outputs[o].has_result || !holds_reduction(program_, output)) continue;
      const NodeId reduction = *reduction_behind(program_, output);
      known.emplace(reduction, widened(result, reduction));
    }
    for (const ProgramOutput& output : program_.outputs)
      seeds_.push_back(add_input({output.dtype, Kind::tensor}, dims_[output.node]));
    values_ = builder_.replay(program_, inputs_, [&](NodeId id, Node& node) {
      if (known.contains(id)) node = builder_.draft().nodes[known.at(id).node];
    });
  }

  Pullback derive() {
    find_wanted();
    std::vector<bool> follows_reduction;
    for (const Node& node : program_.nodes) {
      const auto does = [&](NodeId argument) -> bool { return follows_reduction[argument]; };
      follows_reduction.push_back(node.reduces() || std::ranges::any_of(node.arguments(), does));
    }
    for (size_t o = 0; o < program_.outputs.size(); ++o) {
      const NodeId id = program_.outputs[o].node;
      if (request_.outputs[o].has_gradient) send(id, {seeds_[o], dims_[id], request_.shapes[o]});
    }
    for (int id = program_.nodes.size(), shape = request_.shapes.size(); id-- > 0;) {
      const Node& node = program_.nodes[id];
      shape -= node.reduces();
      if (terms_[id].empty()) continue;
      // Summing is left as late as it can be, so that it ends a launch. But what elements send to a
      // value that is made from a reduction is summed at once, so that its own rules run once a
      // row.
      if (node.op == Op::input || follows_reduction[id]) terms_[id] = {summed(id)};
      if (node.gathers()) {
        pass_to_table(id);
        continue;
      }
      for (const Term& term : terms_[id]) {
        pass_on(id, node.reduces() ? Term{term.value, dims_[node.args[0]], request_.shapes[shape]}
                                   : term);
      }
    }
    return finish();
  }

 private:
  // A part of a node's gradient, which is still to be summed over the dims that the node lacks.
  struct Term {
    Value value;
    DimMask dims;  // that it varies along in principle; `value` may be constant along some
    int shape;     // which has its sizes
  };

  Value add_input(ProgramInput input, DimMask dims) {
    input_dims_.push_back(dims);
    return builder_.input(input);
  }

  void find_wanted() {
    for (const Node& node : program_.nodes) {
      bool wanted = node.op == Op::input && request_.inputs[node.payload].wanted &&
                    is_in(node.dtype, kDifferentiable);
      for (int which = 0; which < traits(node.op).arity; ++which)
        wanted = wanted || (wanted_[node.args[which]] && follows(program_, node, which));
      wanted_.push_back(wanted);
    }
  }

  // A number, or an iota of that length, which the caller works out.
  Value size_input(Kind kind, int shape, DimMask dims) {
    const auto key = std::tuple(kind, shape, dims);
    if (!size_inputs_.contains(key)) {
      const DimMask along = kind == Kind::iota ? dims : 0;
      size_inputs_.emplace(key, add_input({DType::I64, kind, along}, along));
      counts_.push_back({shape, dims});
    }
    return size_inputs_.at(key);
  }

  Value expanded(Value value, DimMask dims, int shape) {
    extend_varying_dims(builder_.draft(), input_dims_, derived_dims_);
    for (DimMask missing = dims & ~derived_dims_[value.node]; missing; missing &= missing - 1)
      value = apply(Op::expand, value, size_input(Kind::iota, shape, missing & -missing));
    return value;
  }

  void send(NodeId to, Term term) {
    if (!wanted_[to]) return;
    term.value = widened(term.value, to);
    const auto found = std::ranges::find_if(terms_[to], [&](const Term& other) {
      return other.dims == term.dims && (other.shape == term.shape || term.dims == dims_[to]);
    });
    if (found == terms_[to].end()) return terms_[to].push_back(term);
    found->value = apply(Op::add, found->value, term.value);
  }

  void pass_on(NodeId id, const Term& term) {
    const Node& node = program_.nodes[id];
    const auto count = [&] {
      return size_input(Kind::number, term.shape, node.payload & term.dims);
    };
    // Deviations add up to zero, so what they would send to their mean does too.
    if (const std::optional<Deviations> deviations = deviations_of(program_, node)) {
      using namespace algebra;
      const Value slope = 2 * partial(id, 0, term.value, count);
      return send(deviations->values,
                  {slope * values_[deviations->centred], term.dims, term.shape});
    }
    for (int which = 0; which < traits(node.op).arity; ++which) {
      if (!wanted_[node.args[which]] || !follows(program_, node, which)) continue;
      send(node.args[which], {partial(id, which, term.value, count), term.dims, term.shape});
    }
  }

  // If no two indices can pick the same element, the table's gradient is a function of its
  // coordinates. Otherwise the gather keeps its terms, for the caller to add up.
  void pass_to_table(NodeId id) {
    using namespace algebra;
    const Node& node = program_.nodes[id];
    const NodeId table = node.args[0], index = node.args[1];
    const DimMask dim = node.payload;
    const Term term = summed(id);
    terms_[id].clear();
    if (!(dims_[table] & dim)) return send(table, term);
    if (dims_[index] & (dim | ~dims_[table])) return terms_[id].push_back(term);
    const int shape = request_.shapes.size() + program_.nodes[table].payload;
    const Value position =
        position_of(values_[index], size_input(Kind::number, shape, dim), node.op == Op::index);
    const Value is_picked = equal(size_input(Kind::iota, shape, dim), position);
    send(table, {where(is_picked, term.value, 0.0), dims_[table], shape});
  }

  Term summed(NodeId id) {
    std::optional<Value> total;
    for (const auto& [value, dims, shape] : terms_[id]) {
      const DimMask excess = dims & ~dims_[id];
      const Value sum = excess ? reduce(Op::sum, expanded(value, dims, shape), excess) : value;
      total = total ? apply(Op::add, *total, sum) : sum;
    }
    return {*total, dims_[id], terms_[id][0].shape};
  }

  // The output whose gradient is also that of a value of this dtype and rank, as it came.
  std::optional<int> unchanged_seed(Value gradient, DType dtype, int rank) {
    for (int o = 0; o < std::ssize(seeds_); ++o) {
      const ProgramOutput& output = program_.outputs[o];
      const auto is_higher = [&](int other) { return request_.inputs[other].rank > rank; };
      if (output.dtype == dtype && widened(seeds_[o], output.node).node == gradient.node &&
          std::ranges::none_of(output.all.inputs, is_higher)) {
        return o;
      }
    }
    return std::nullopt;
  }

  // The argument that a node of the new program is, as it came or widened. -1 if there is none.
  int argument_behind(NodeId id) {
    const Program& draft = builder_.draft();
    const Node& node = draft.nodes[id];
    const Node& source = node.op == Op::cast ? draft.nodes[node.args[0]] : node;
    const bool is_tensor =
        source.op == Op::input && draft.inputs[source.payload].kind == Kind::tensor;
    const bool is_widened = is_in(source.dtype, kFloat) && computed(source.dtype) == node.dtype;
    return is_tensor && is_widened ? int(source.payload) : -1;
  }

  // Terms need not be stored if they are one argument times another that has a weight for each
  // index. Gives the places of the two.
  std::optional<std::pair<int, int>> factors_of(const ProgramGather& gather) {
    if (!request_.takes_weights || terms_[gather.node].empty()) return std::nullopt;
    const Node product = builder_.draft().nodes[terms_[gather.node][0].value.node];
    if (product.op != Op::mul) return std::nullopt;
    for (const int which : {0, 1}) {
      const int terms = argument_behind(product.args[which]);
      const int weights = argument_behind(product.args[1 - which]);
      const DimMask columns = ~input_dims_[gather.index];
      if (terms >= 0 && weights >= 0 && (input_dims_[terms] & columns) &&
          !(input_dims_[weights] & columns))
        return std::pair(terms, weights);
    }
    return std::nullopt;
  }

  Pullback finish() {
    using Input = PullbackRequest::Input;
    const int first_seed = program_.inputs.size() + seeds_.size();
    const DimMask all_dims = last_dims(std::ranges::max(request_.inputs, {}, &Input::rank).rank);
    std::vector<int> places(program_.inputs.size(), -1), gather_places(program_.gathers.size(), -1);
    std::vector<int*> computed;
    std::map<std::pair<NodeId, DimMask>, int> outputs;
    const auto store = [&](NodeId id, int rank, int& place) {
      if (terms_[id].empty()) return;
      const DType dtype = program_.nodes[id].dtype;
      const Term& gradient = terms_[id][0];
      if (const std::optional<int> seed = unchanged_seed(gradient.value, dtype, rank))
        return void(place = first_seed + *seed);
      const Value whole = expanded(builder_.cast(gradient.value, dtype), dims_[id], gradient.shape);
      const DimMask squeezed = all_dims & ~last_dims(rank);
      const auto [entry, is_new] = outputs.try_emplace({whole.node, squeezed}, outputs.size());
      if (is_new) builder_.output(whole, squeezed);
      place = entry->second;
      computed.push_back(&place);
    };
    const auto rank_of = [&](int input) { return request_.inputs[input].rank; };
    for (NodeId id = 0; id < std::ssize(program_.nodes); ++id) {
      const Node& node = program_.nodes[id];
      if (node.op == Op::input) store(id, rank_of(node.payload), places[node.payload]);
    }
    std::vector<int> weight_places(gather_places.size(), -1);
    for (size_t at = 0; at < gather_places.size(); ++at) {
      const ProgramGather& gather = program_.gathers[at];
      if (const auto factors = factors_of(gather)) {
        std::tie(gather_places[at], weight_places[at]) = *factors;
      } else {
        store(gather.node, std::max(rank_of(gather.table), rank_of(gather.index)),
              gather_places[at]);
      }
    }
    for (int* place : computed) *place += input_dims_.size();
    if (outputs.empty()) return {std::nullopt, counts_, places, gather_places, weight_places};
    Subprogram derived = without_unused_inputs(builder_.finish());
    if (holds_last_dim()) derived = led_by(derived, first_seed, first_seed + seeds_.size());
    return {derived, counts_, places, gather_places, weight_places};
  }

  // Whether elements read reductions over the last dim alone, as in a norm or a softmax. Their
  // gradients are then laid out like those that come in, as in torch, and not like the input.
  bool holds_last_dim() const {
    const auto is_of_last = [&](const ProgramReduction& reduction) {
      return program_.node_of(reduction).payload == 1;
    };
    const auto reads_one = [](const ProgramOutput& output) {
      return !is_mapped(output) && !is_finished(output);
    };
    return std::ranges::all_of(program_.reductions, is_of_last) &&
           std::ranges::any_of(program_.outputs, reads_one);
  }

  const PullbackRequest& request_;
  std::vector<DimMask> input_dims_;           // of the new program's inputs
  std::vector<DimMask> dims_, derived_dims_;  // of the nodes of the old program, and of the new one
  std::vector<Value> seeds_;
  std::vector<bool> wanted_;
  std::vector<std::vector<Term>> terms_;
  std::map<std::tuple<Kind, int, DimMask>, Value> size_inputs_;
  std::vector<Pullback::Count> counts_;
};

class Forward : Derivation {
 public:
  Forward(const Program& program, const std::vector<int>& moving)
      : Derivation(program), input_tangents_(program.inputs.size()) {
    for (const int input : moving)
      input_tangents_[input] = builder_.input({program.inputs[input].dtype, Kind::tensor});
    values_ = builder_.replay(program, inputs_);
  }

  Subprogram derive() {
    for (NodeId id = 0; id < std::ssize(program_.nodes); ++id) tangents_.push_back(tangent_of(id));
    for (const ProgramOutput& output : program_.outputs) {
      if (!tangents_[output.node]) continue;
      const Value stored = builder_.cast(*tangents_[output.node], output.dtype);
      builder_.output(apply(Op::expand, stored, values_[output.node]), output.squeezed);
    }
    return without_unused_inputs(builder_.finish());
  }

 private:
  std::optional<Value> tangent_of(NodeId id) {
    const Node& node = program_.nodes[id];
    std::optional<Value> total =
        node.op == Op::input ? input_tangents_[node.payload] : std::nullopt;
    for (int which = 0; which < traits(node.op).arity; ++which) {
      const std::optional<Value>& tangent = tangents_[node.args[which]];
      if (!tangent || !follows(program_, node, which)) continue;
      const Value term = node.reduces()   ? reduced(id, *tangent)
                         : node.gathers() ? gathered(node)
                                          : partial(id, which, *tangent);
      total = total ? apply(Op::add, *total, widened(term, id)) : widened(term, id);
    }
    return total ? std::optional(widened(*total, id)) : std::nullopt;
  }

  Value gathered(const Node& node) {
    const Value table = *input_tangents_[program_.nodes[node.args[0]].payload];
    return builder_.apply(node.op, {table, values_[node.args[1]]}, node.payload);
  }

  Value reduced(NodeId id, Value tangent) {
    const Node& node = program_.nodes[id];
    tangent = apply(Op::expand, tangent, values_[node.args[0]]);
    return traits(node.op).linear[0] ? reduce(node.op, tangent, node.payload)
                                     : reduce(Op::sum, partial(id, 0, tangent), node.payload);
  }

  std::vector<std::optional<Value>> input_tangents_, tangents_;
};

}  // namespace

const std::vector<std::vector<int>>& differentiable_inputs(const Program& program) {
  static auto& memo = *new Memo<const Program*, std::vector<std::vector<int>>>;
  return memo.get(&program, [&] {
    std::vector<std::vector<int>> of_outputs;
    for (const ProgramOutput& output : program.outputs) {
      std::vector<int>& inputs = of_outputs.emplace_back();
      std::vector<bool> reached(program.nodes.size());
      reached[output.node] = is_in(output.dtype, kDifferentiable);
      for (NodeId id = output.node; id >= 0; --id) {
        const Node& node = program.nodes[id];
        if (reached[id] && node.op == Op::input) inputs.push_back(node.payload);
        for (int which = 0; reached[id] && which < traits(node.op).arity; ++which) {
          if (follows(program, node, which)) reached[node.args[which]] = true;
        }
      }
    }
    return of_outputs;
  });
}

std::optional<NodeId> reduction_behind(const Program& program, const ProgramOutput& output) {
  const Node& last = program.nodes[output.node];
  const NodeId id = last.op == Op::cast ? last.args[0] : output.node;
  const Op op = program.nodes[id].op;
  const bool is_read = op == Op::amax || op == Op::amin || op == Op::logsumexp || op == Op::norm;
  return is_read && is_in(program.nodes[id].dtype, kFloat) ? std::optional(id) : std::nullopt;
}

bool holds_reduction(const Program& program, const ProgramOutput& output) {
  const std::optional<NodeId> id = reduction_behind(program, output);
  if (!id || id == output.node) return id.has_value();
  // An extreme of halves is a half.
  const Node &reduction = program.nodes[*id], &argument = program.nodes[reduction.args[0]];
  return (reduction.op == Op::amax || reduction.op == Op::amin) && argument.op == Op::cast &&
         argument.dtype == computed(output.dtype) &&
         program.nodes[argument.args[0]].dtype == output.dtype;
}

const Pullback& pullback(const PullbackRequest& request) {
  static auto& memo = *new Memo<PullbackRequest, Pullback>;
  return memo.get(request, [&] { return Backward(request).derive(); });
}

const Subprogram& pushforward(const Program& program, const std::vector<int>& moving) {
  static auto& memo = *new Memo<std::pair<const Program*, std::vector<int>>, Subprogram>;
  return memo.get(std::pair(&program, moving), [&] { return Forward(program, moving).derive(); });
}

}  // namespace singe
