#include "program/program.h"

#include <algorithm>

#include "program/text.h"
#include "support/memo.h"

namespace singe {
namespace {

std::vector<bool> reachable(const Program& program, std::span<const ProgramOutput> outputs) {
  std::vector<bool> reached(program.nodes.size());
  for (const ProgramOutput& output : outputs) reached[output.node] = true;
  for (NodeId id = program.nodes.size(); id-- > 0;) {
    if (!reached[id]) continue;
    for (const NodeId argument : program.nodes[id].arguments()) reached[argument] = true;
  }
  return reached;
}

void drop_dead_nodes(Program& program) {
  const std::vector<bool> live = reachable(program, program.outputs);
  std::vector<NodeId> renamed(program.nodes.size());
  std::vector<Node> kept;
  for (size_t id = 0; id < program.nodes.size(); ++id) {
    if (!live[id]) continue;
    Node node = program.nodes[id];
    for (int a = 0; a < traits(node.op).arity; ++a) node.args[a] = renamed[node.args[a]];
    renamed[id] = kept.size();
    kept.push_back(node);
  }
  program.nodes = std::move(kept);
  for (ProgramOutput& output : program.outputs) output.node = renamed[output.node];
}

std::vector<int> inputs_read_by(const Program& program, std::span<const ProgramOutput> outputs) {
  const std::vector<bool> reached = reachable(program, outputs);
  std::vector<int> inputs;
  for (size_t id = 0; id < program.nodes.size(); ++id) {
    if (reached[id] && program.nodes[id].op == Op::input)
      inputs.push_back(program.nodes[id].payload);
  }
  std::ranges::sort(inputs);
  return inputs;
}

}  // namespace

const Program& intern(Program program) {
  static auto& programs = *new Memo<std::string, Program>;
  drop_dead_nodes(program);
  const std::string text = to_text(program);
  return programs.get(text, [&] {
    for (ProgramOutput& output : program.outputs)
      output.inputs = inputs_read_by(program, {&output, 1});
    program.text = text;
    program.row_steps = std::ranges::count_if(program.nodes, is_row_step, &Node::op);
    return std::move(program);
  });
}

Subprogram without_unused_inputs(const Program& program) {
  std::vector<int> sources = inputs_read_by(program, program.outputs);
  Program compact = program;
  compact.inputs.clear();
  for (const int source : sources) compact.inputs.push_back(program.inputs[source]);
  for (Node& node : compact.nodes) {
    if (node.op != Op::input) continue;
    node.payload = std::ranges::lower_bound(sources, node.payload) - sources.begin();
  }
  return {&intern(std::move(compact)), std::move(sources)};
}

const Subprogram& select(const Program& program, const std::vector<int>& outputs) {
  static auto& parts = *new Memo<std::pair<const Program*, std::vector<int>>, Subprogram>;
  return parts.get(std::pair(&program, outputs), [&] {
    Program part = program;
    part.outputs.clear();
    for (const int output : outputs) part.outputs.push_back(program.outputs[output]);
    return without_unused_inputs(part);
  });
}

const Program& converted(const Program& program, DType dtype) {
  if (program.outputs[0].dtype == dtype) return program;
  static auto& programs = *new Memo<std::pair<const Program*, DType>, const Program*>;
  return *programs.get(std::pair(&program, dtype), [&] {
    Program changed = program;
    ProgramOutput& output = changed.outputs[0];
    output.dtype = dtype;
    if (!changed.reduces()) {
      changed.nodes.push_back({Op::cast, dtype, {output.node}});
      output.node = changed.nodes.size() - 1;
    }
    return &intern(std::move(changed));
  });
}

const Program& conversion(DType from, DType to) {
  static const auto& copies = *[] {
    auto* programs = new std::vector<const Program*>;
    for (size_t index = 0; index < std::size(kDTypes); ++index) {
      const auto dtype = static_cast<DType>(index);
      programs->push_back(
          &intern({{{dtype, Kind::tensor}}, {{Op::input, dtype}}, {{0, dtype}}, {}}));
    }
    return programs;
  }();
  return converted(*copies[static_cast<int>(from)], to);
}

}  // namespace singe
