#include "program/program.h"

#include <algorithm>
#include <bit>

#include "program/text.h"
#include "support/memo.h"

namespace singe {
namespace {

// Marks all that the marked nodes are computed from.
void mark_arguments(const Program& program, std::vector<bool>& marked, bool indirectly) {
  for (NodeId id = program.nodes.size(); id-- > 0;) {
    const Node& node = program.nodes[id];
    if (!marked[id] || (node.reduces() && !indirectly)) continue;
    for (const NodeId argument : node.arguments().subspan(node.gathers() && !indirectly))
      marked[argument] = true;
  }
}

void drop_dead_nodes(Program& program) {
  std::vector<bool> live(program.nodes.size());
  for (const ProgramOutput& output : program.outputs) live[output.node] = true;
  mark_arguments(program, live, true);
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

Dependencies dependencies_of(const Program& program, NodeId root, bool indirectly) {
  std::vector<bool> reached(program.nodes.size());
  reached[root] = true;
  mark_arguments(program, reached, indirectly);
  Dependencies found;
  for (int id = 0, reduction = 0; id <= root; reduction += program.nodes[id++].reduces()) {
    const Node& node = program.nodes[id];
    if (reached[id] && node.op == Op::input) found.inputs.push_back(node.payload);
    if (reached[id] && node.reduces()) found.reductions.push_back(reduction);
  }
  for (int gather = 0; gather < std::ssize(program.gathers); ++gather) {
    if (reached[program.gathers[gather].node]) found.gathers.push_back(gather);
  }
  std::ranges::sort(found.inputs);
  return found;
}

Dependencies direct_dependencies(const Program& program, NodeId root) {
  Dependencies direct = dependencies_of(program, root, false);
  if (direct.reductions.empty()) return direct;
  const Dependencies& last = program.reductions[direct.reductions.back()].direct;
  const std::span earlier = std::span(direct.reductions).first(direct.reductions.size() - 1);
  if (last.inputs == direct.inputs && last.gathers == direct.gathers &&
      std::ranges::equal(last.reductions, earlier)) {
    direct.like_argument_of = direct.reductions.back();
  }
  return direct;
}

Extent extent_of(const Program& program, const Node& node) {
  if (node.reduces()) return Extent::kRow;
  const bool is_tensor = node.op == Op::input && program.inputs[node.payload].kind != Kind::number;
  Extent extent = is_tensor ? Extent::kElement : Extent::kUniform;
  for (const NodeId argument : node.arguments())
    extent = std::max(extent, program.extents[argument]);
  return extent;
}

void analyse(Program& program) {
  program.extents.clear();
  program.reductions.clear();
  program.gathers.clear();
  for (NodeId id = 0; const Node& node : program.nodes) {
    program.extents.push_back(extent_of(program, node));
    if (node.reduces())
      program.reductions.push_back({id, direct_dependencies(program, node.args[0])});
    if (node.gathers()) {
      const auto input = [&](int which) { return int(program.nodes[node.args[which]].payload); };
      program.gathers.push_back({id, input(0), input(1), node.payload, node.op == Op::index});
    }
    ++id;
  }
  for (ProgramOutput& output : program.outputs) {
    output.direct = direct_dependencies(program, output.node);
    output.all = dependencies_of(program, output.node, true);
  }
  const auto count = [&](Op op) { return std::ranges::count(program.nodes, op, &Node::op); };
  program.reads_every_input = count(Op::input) == std::ssize(program.inputs) && !count(Op::expand);
}

}  // namespace

const Program& intern(Program program) {
  static auto& programs = *new Memo<std::string, Program>;
  drop_dead_nodes(program);
  const std::string text = to_text(program);
  return programs.get(text, [&] {
    program.text = text;
    analyse(program);
    return std::move(program);
  });
}

void extend_varying_dims(const Program& program, const std::vector<DimMask>& of_inputs,
                         std::vector<DimMask>& of_nodes) {
  for (const Node& node : std::span(program.nodes).subspan(of_nodes.size())) {
    DimMask dims = node.op == Op::input ? of_inputs[node.payload] : 0;
    for (const NodeId argument : node.arguments()) dims |= of_nodes[argument];
    if (node.gathers()) dims = (dims & ~node.payload) | of_nodes[node.args[1]];
    of_nodes.push_back(node.reduces() ? dims & ~node.payload : dims);
  }
}

double constant_value(const Node& node) {
  return node.dtype == DType::F64 ? std::bit_cast<double>(node.payload) : int64_t(node.payload);
}

}  // namespace singe
