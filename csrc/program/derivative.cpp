#include "program/derivative.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "program/partials.h"
#include "support/memo.h"

namespace singe {
namespace {

using Flow = std::vector<std::optional<Value>>;  // a gradient or a tangent for each node

// Whether a node only widens a value of `dtype`.
bool is_stored_in(const Program& program, NodeId id, DType dtype) {
  const Node& node = program.nodes[id];
  return node.op == Op::cast && node.dtype == computed(dtype) &&
         program.nodes[node.args[0]].dtype == dtype;
}

// A new program that starts as a copy of another, with the arguments that derivative.h lists.
class Derivation {
 public:
  explicit Derivation(const Program& program) : program_(program) {
    for (const ProgramInput& input : program.inputs) inputs_.push_back(builder.input(input));
    const bool is_norm = program.outputs[0].combiner == Combiner::norm;
    parameter_ = builder.input({is_norm ? DType::F64 : DType::I64, Kind::number});
    values_ = builder.replay(program, inputs_);
  }

  std::optional<Statistic> missing_statistic() const {
    const ProgramOutput& output = program_.outputs[0];
    return next_statistic(output, values_[output.node], statistics_);
  }

  void read_statistics(size_t count, bool by_rows = false) {
    const DType dtype = values_[program_.outputs[0].node].dtype;
    while (statistics_.size() < count) {
      const Statistic statistic = *missing_statistic();
      const Value given = builder.input({stored_dtype(statistic), Kind::tensor});
      statistics_.push_back(by_rows && statistic.combiner == Combiner::sum
                                ? apply(Op::row_sum, statistic.value)
                                : builder.cast(given, dtype));
    }
  }

  // An extreme of halves is a half, so the program's own result can serve as it is.
  DType stored_dtype(const Statistic& statistic) const {
    const ProgramOutput& output = program_.outputs[0];
    const bool picks = statistic.combiner == Combiner::amax || statistic.combiner == Combiner::amin;
    return picks && is_stored_in(program_, output.node, output.dtype) ? output.dtype
                                                                      : statistic.value.dtype;
  }

  // Gradients and tangents stay in the computing type until they are stored.
  Value widened(Value value, DType like) { return builder.cast(value, computed(like)); }

  Value read_seed(DType dtype) {
    const Value seed = widened(builder.input({dtype, Kind::tensor}), dtype);
    seeds.emplace_back(seed.node, dtype);
    return seed;
  }

  int first_seed() const { return inputs_.size() + 1 + statistics_.size(); }

  Value through(const ProgramOutput& output, Value seed) {
    const Value x = values_[output.node];
    return partial(output, widened(seed, x.dtype), x, parameter_, statistics_);
  }

  Value through(NodeId id, int which, Value seed) {
    const Node& node = program_.nodes[id];
    std::vector<Value> arguments;
    for (const NodeId argument : node.arguments()) arguments.push_back(values_[argument]);
    return partial(node.op, which, seed, arguments, values_[id]);
  }

  void accumulate(Flow& flow, NodeId id, Value term) {
    term = widened(term, program_.nodes[id].dtype);
    flow[id] = flow[id] ? apply(Op::add, *flow[id], term) : term;
  }

  Subprogram finish() { return without_unused_inputs(builder.finish()); }

  Builder builder{DType::F64};
  std::vector<std::pair<NodeId, DType>> seeds;  // each widened, with the dtype that it came in

 private:
  const Program& program_;
  std::vector<Value> inputs_, values_, statistics_;
  Value parameter_;
};

bool carries_gradient(const Program& program, NodeId id) {
  // `row_max` only keeps an exponential in range, so it counts as a constant.
  return is_in(program.nodes[id].dtype, kDifferentiable) && program.nodes[id].op != Op::row_max;
}

bool carries_gradient(const Program& program, const ProgramOutput& output) {
  return is_in(output.dtype, kDifferentiable) && !finds_position(output.combiner) &&
         carries_gradient(program, output.node);
}

NodeId node_of_input(const Program& program, int input) {
  const auto reads_it = [&](const Node& node) {
    return node.op == Op::input && node.payload == input;
  };
  return std::ranges::find_if(program.nodes, reads_it) - program.nodes.begin();
}

// The nodes that have one value a row: its reductions, and what is made of them and of numbers.
std::vector<bool> find_row_values(const Program& program) {
  std::vector<bool> varies, row_values;
  for (const Node& node : program.nodes) {
    const auto any_argument = [&](const std::vector<bool>& flags) {
      return std::ranges::any_of(node.arguments(), [&](NodeId id) { return flags[id]; });
    };
    const bool is_tensor =
        node.op == Op::input && program.inputs[node.payload].kind != Kind::number;
    varies.push_back(is_tensor || (!is_row_step(node.op) && any_argument(varies)));
    row_values.push_back(!varies.back() && (is_row_step(node.op) || any_argument(row_values)));
  }
  return row_values;
}

// What elements send to a row's value is summed at once, so that its own rules run once a row.
Flow gradients(const Program& program, Derivation& derivation, bool by_rows = false) {
  derivation.read_statistics(statistics_of(program).size(), by_rows);
  const std::vector<bool> is_row_value = find_row_values(program);
  Flow flow(program.nodes.size()), unsummed(program.nodes.size());
  const auto send = [&](NodeId to, Value term, bool from_elements) {
    derivation.accumulate(from_elements && is_row_value[to] ? unsummed : flow, to, term);
  };
  for (const ProgramOutput& output : program.outputs) {
    const Value seed = derivation.read_seed(output.dtype);
    if (carries_gradient(program, output))
      send(output.node, derivation.through(output, seed), true);
  }
  for (NodeId id = program.nodes.size(); id-- > 0;) {
    if (unsummed[id]) derivation.accumulate(flow, id, apply(Op::row_sum, *unsummed[id]));
    const std::span arguments = program.nodes[id].arguments();
    const bool spreads = is_row_step(program.nodes[id].op);
    for (size_t which = 0; flow[id] && which < arguments.size(); ++which) {
      if (!carries_gradient(program, arguments[which])) continue;
      const Value term = spreads ? *flow[id] : derivation.through(id, which, *flow[id]);
      send(arguments[which], term, spreads || !is_row_value[id]);
    }
  }
  return flow;
}

}  // namespace

const std::vector<Subprogram>& statistics_of(const Program& program) {
  static auto& memo = *new Memo<const Program*, std::vector<Subprogram>>;
  return memo.get(&program, [&] {
    std::vector<Subprogram> statistics;
    while (carries_gradient(program, program.outputs[0])) {
      Derivation derivation(program);
      derivation.read_statistics(statistics.size());
      const std::optional<Statistic> next = derivation.missing_statistic();
      if (!next) break;
      derivation.builder.reduce(next->combiner, next->value, derivation.stored_dtype(*next),
                                next->order);
      statistics.push_back(derivation.finish());
    }
    return statistics;
  });
}

bool result_is_statistic(const Program& program) {
  const std::vector<Subprogram>& statistics = statistics_of(program);
  if (statistics.empty()) return false;
  const ProgramOutput &result = program.outputs[0], &first = statistics[0].program->outputs[0];
  return first.combiner == result.combiner && first.dtype == result.dtype;
}

const std::vector<int>& differentiable_inputs(const Program& program) {
  static auto& memo = *new Memo<const Program*, std::vector<int>>;
  return memo.get(&program, [&] {
    Derivation derivation(program);
    const Flow flow = gradients(program, derivation);
    std::vector<int> inputs;
    for (size_t id = 0; id < flow.size(); ++id) {
      if (flow[id] && program.nodes[id].op == Op::input)
        inputs.push_back(program.nodes[id].payload);
    }
    std::ranges::sort(inputs);
    return inputs;
  });
}

const Pullback& pullback(const Program& program, const std::vector<int>& dense,
                         const std::vector<int>& summed, bool by_rows) {
  using Indices = std::vector<int>;
  static auto& memo = *new Memo<std::tuple<const Program*, Indices, Indices, bool>, Pullback>;
  return memo.get(std::tuple(&program, dense, summed, by_rows), [&] {
    Derivation derivation(program);
    const Flow flow = gradients(program, derivation, by_rows);
    Builder& builder = derivation.builder;
    const int arguments = derivation.first_seed() + program.outputs.size();

    std::map<std::pair<NodeId, DType>, int> places;
    for (int place = derivation.first_seed(); const auto& seed : derivation.seeds)
      places[seed] = place++;
    const auto gradient_of = [&](int input) {
      return std::pair(*flow[node_of_input(program, input)], program.inputs[input].dtype);
    };
    Pullback result;
    int outputs = 0;
    for (const int input : dense) {
      const auto [gradient, dtype] = gradient_of(input);
      const auto [entry, is_new] = places.try_emplace({gradient.node, dtype}, arguments + outputs);
      result.places.push_back(entry->second);
      if (is_new) builder.output(builder.cast(gradient, dtype)), ++outputs;
    }
    // These are not shared: each is viewed in its input's shape, and autograd would give two leaves
    // views of one tensor to accumulate in.
    for (const int input : summed) {
      const auto [gradient, dtype] = gradient_of(input);
      builder.reduce(Combiner::sum, gradient, dtype);
      result.places.push_back(arguments + outputs++);
    }
    if (outputs > 0) result.computed = derivation.finish();
    return result;
  });
}

const Subprogram& pushforward(const Program& program, const std::vector<int>& moving) {
  static auto& memo = *new Memo<std::pair<const Program*, std::vector<int>>, Subprogram>;
  return memo.get(std::pair(&program, moving), [&] {
    Derivation derivation(program);
    derivation.read_statistics(statistics_of(program).size());
    Flow flow(program.nodes.size());
    for (const int input : moving) {
      flow[node_of_input(program, input)] = derivation.read_seed(program.inputs[input].dtype);
    }
    for (NodeId id = 0; id < NodeId(program.nodes.size()); ++id) {
      const std::span arguments = program.nodes[id].arguments();
      for (size_t which = 0; carries_gradient(program, id) && which < arguments.size(); ++which) {
        const std::optional<Value> tangent = flow[arguments[which]];
        if (tangent) derivation.accumulate(flow, id, derivation.through(id, which, *tangent));
      }
    }
    const ProgramOutput& output = program.outputs[0];
    const Value tangent = derivation.through(output, *flow[output.node]);
    program.reduces() ? derivation.builder.reduce(Combiner::sum, tangent, output.dtype)
                      : derivation.builder.output(derivation.builder.cast(tangent, output.dtype));
    return derivation.finish();
  });
}

}  // namespace singe
