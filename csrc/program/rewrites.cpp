#include "program/rewrites.h"

#include <algorithm>
#include <utility>

#include "support/memo.h"

namespace singe {
namespace {

template <class Detail, class Result>
using MemoOfPrograms = Memo<std::pair<const Program*, Detail>, Result>;

}  // namespace

void add_output(Program& program, NodeId node, DType dtype) {
  if (program.nodes[node].dtype != dtype) {
    program.nodes.push_back({Op::cast, dtype, {node}});
    node = program.nodes.size() - 1;
  }
  program.outputs.push_back({node, dtype});
}

Subprogram without_unused_inputs(const Program& program) {
  Program compact = intern(program);
  std::vector<int> sources;
  for (const Node& node : compact.nodes) {
    if (node.op == Op::input) sources.push_back(node.payload);
  }
  std::ranges::sort(sources);
  compact.inputs.clear();
  for (const int source : sources) compact.inputs.push_back(program.inputs[source]);
  for (Node& node : compact.nodes) {
    if (node.op != Op::input) continue;
    node.payload = std::ranges::lower_bound(sources, int(node.payload)) - sources.begin();
  }
  return {&intern(std::move(compact)), std::move(sources)};
}

Subprogram led_by(Subprogram part, int first, int last) {
  const std::vector<int> before = part.sources;
  std::ranges::stable_partition(part.sources,
                                [&](int source) { return source >= first && source < last; });
  Program program = *part.program;
  for (Node& node : program.nodes) {
    if (node.op != Op::input) continue;
    const size_t place =
        std::ranges::find(part.sources, before[node.payload]) - part.sources.begin();
    program.inputs[place] = part.program->inputs[std::exchange(node.payload, place)];
  }
  return {&intern(std::move(program)), std::move(part.sources)};
}

const Subprogram& select(const Program& program, const std::vector<int>& outputs) {
  static auto& memo = *new MemoOfPrograms<std::vector<int>, Subprogram>;
  return memo.get(std::pair(&program, outputs), [&] {
    Program part = program;
    part.outputs.clear();
    for (const int output : outputs) part.outputs.push_back(program.outputs[output]);
    return without_unused_inputs(part);
  });
}

const Subprogram& without_expands(const Program& program) {
  static auto& memo = *new Memo<const Program*, Subprogram>;
  return memo.get(&program, [&] {
    Program plain = program;
    const auto skip = [&](NodeId& id) {
      if (plain.nodes[id].op == Op::expand) id = plain.nodes[id].args[0];
    };
    for (Node& node : plain.nodes)
      std::ranges::for_each_n(node.args.begin(), traits(node.op).arity, skip);
    for (ProgramOutput& output : plain.outputs) skip(output.node);
    return without_unused_inputs(plain);
  });
}

const Hoisted& hoist(const Program& program, const std::vector<NodeId>& nodes) {
  static auto& memo = *new MemoOfPrograms<std::vector<NodeId>, Hoisted>;
  return memo.get(std::pair(&program, nodes), [&] {
    Program alone = program, rest = program;
    alone.outputs.clear();
    for (const NodeId id : nodes) {
      const DType dtype = program.nodes[id].dtype;
      add_output(alone, id, dtype);
      rest.nodes[id] = {Op::input, dtype, {}, rest.inputs.size()};
      rest.inputs.push_back({dtype, Kind::tensor});
    }
    return Hoisted{without_unused_inputs(alone), without_unused_inputs(rest)};
  });
}

const Program& with_terms_as_outputs(const Program& program, const std::vector<int>& sums) {
  static auto& memo = *new MemoOfPrograms<std::vector<int>, const Program*>;
  return *memo.get(std::pair(&program, sums), [&] {
    Program changed = program;
    for (ProgramOutput& output : changed.outputs) {
      if (!output.finishes_reduction() || !std::ranges::count(sums, output.direct.reductions[0]))
        continue;
      const Node& sum = program.node_of(program.reductions[output.direct.reductions[0]]);
      output = {sum.args[0], sum.dtype};
    }
    return &intern(std::move(changed));
  });
}

const Program& converted(const Program& program, DType dtype) {
  if (program.outputs[0].dtype == dtype) return program;
  static auto& memo = *new MemoOfPrograms<DType, const Program*>;
  return *memo.get(std::pair(&program, dtype), [&] {
    Program changed = program;
    changed.outputs.clear();
    add_output(changed, program.outputs[0].node, dtype);
    changed.outputs[0].squeezed = program.outputs[0].squeezed;
    return &intern(std::move(changed));
  });
}

const Program& conversion(DType from, DType to) {
  static const auto& copies = *[] {
    auto* programs = new std::vector<const Program*>;
    for (size_t index = 0; index < std::size(kDTypes); ++index) {
      const auto dtype = static_cast<DType>(index);
      programs->push_back(&intern({{{dtype, Kind::tensor}}, {{Op::input, dtype}}, {{0, dtype}}}));
    }
    return programs;
  }();
  return converted(*copies[static_cast<int>(from)], to);
}

}  // namespace singe
