#include "program/derivative.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "program/partials.h"
#include "support/memo.h"

namespace singe {
namespace {

using Flow = std::vector<std::optional<Value>>;  // a gradient or a tangent for each node

// A new program that starts as a copy of another, with the arguments that derivative.h lists.
class Derivation {
 public:
  explicit Derivation(const Program& program) : program_(program) {
    for (const ProgramInput& input : program.inputs) inputs_.push_back(builder.input(input));
    count_ = builder.input({DType::I64, Kind::number});
    values_ = builder.replay(program, inputs_);
  }

  std::optional<Statistic> missing_statistic() const {
    const ProgramOutput& output = program_.outputs[0];
    return next_statistic(output, values_[output.node], statistics_);
  }

  void read_statistics(size_t count) {
    const DType dtype = values_[program_.outputs[0].node].dtype;
    while (statistics_.size() < count) statistics_.push_back(builder.input({dtype, Kind::tensor}));
  }

  // Gradients and tangents stay in the computing type until they are stored.
  Value widened(Value value, DType like) { return builder.cast(value, computed(like)); }
  Value read_seed(DType dtype) { return widened(builder.input({dtype, Kind::tensor}), dtype); }

  Value through(const ProgramOutput& output, Value seed) {
    const Value x = values_[output.node];
    return partial(output, widened(seed, x.dtype), x, count_, statistics_);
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

 private:
  const Program& program_;
  std::vector<Value> inputs_, values_, statistics_;
  Value count_;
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

Flow gradients(const Program& program, Derivation& derivation) {
  derivation.read_statistics(statistics_of(program).size());
  Flow flow(program.nodes.size());
  for (const ProgramOutput& output : program.outputs) {
    const Value seed = derivation.read_seed(output.dtype);
    if (!carries_gradient(program, output)) continue;
    derivation.accumulate(flow, output.node, derivation.through(output, seed));
  }
  for (NodeId id = program.nodes.size(); id-- > 0;) {
    const std::span arguments = program.nodes[id].arguments();
    for (size_t which = 0; flow[id] && which < arguments.size(); ++which) {
      if (!carries_gradient(program, arguments[which])) continue;
      derivation.accumulate(flow, arguments[which], derivation.through(id, which, *flow[id]));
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
      derivation.builder.reduce(next->combiner, next->value, next->value.dtype, next->order);
      statistics.push_back(derivation.finish());
    }
    return statistics;
  });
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

const Subprogram& pullback(const Program& program, const std::vector<int>& wanted, bool summed) {
  static auto& memo = *new Memo<std::tuple<const Program*, std::vector<int>, bool>, Subprogram>;
  return memo.get(std::tuple(&program, wanted, summed), [&] {
    Derivation derivation(program);
    const Flow flow = gradients(program, derivation);
    for (const int input : wanted) {
      const Value gradient = *flow[node_of_input(program, input)];
      const DType dtype = program.inputs[input].dtype;
      summed ? derivation.builder.reduce(Combiner::sum, gradient, dtype)
             : derivation.builder.output(derivation.builder.cast(gradient, dtype));
    }
    return derivation.finish();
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
