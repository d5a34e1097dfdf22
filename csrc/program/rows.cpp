#include "program/rows.h"

#include <algorithm>

#include "support/memo.h"

namespace singe {

const Hoisted& hoist_row_step(const Program& program) {
  static auto& memo = *new Memo<const Program*, Hoisted>;
  return memo.get(&program, [&] {
    Program statistic = program, rest = program;
    Node& step = *std::ranges::find_if(rest.nodes, is_row_step, &Node::op);
    statistic.outputs = {
        {step.args[0], step.dtype, step.op == Op::row_sum ? Combiner::sum : Combiner::amax}};
    rest.inputs.push_back({step.dtype, Kind::tensor});
    step = {Op::input, step.dtype, {}, std::ssize(program.inputs)};
    return Hoisted{without_unused_inputs(statistic), without_unused_inputs(rest)};
  });
}

}  // namespace singe
