// A program: a graph of operations on tensors and numbers. Every kernel runs one.
//
// Values broadcast as torch's do. A reduction is a node like any other, and leaves a dim of size 1
// for each dim that it reduces.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "program/operation.h"

namespace singe {

// How much say a value has in promotion, least first. An `iota` input is given a length, and counts
// from 0 along one dim.
enum class Kind : uint8_t { number, scalar, tensor, iota };

constexpr bool is_given_a_number(Kind kind) { return kind == Kind::number || kind == Kind::iota; }

// How often a value changes. One that is made of reductions and numbers alone is the same all along
// a row, which is the elements that a reduction combines.
enum class Extent : uint8_t { kUniform, kRow, kElement };

using NodeId = int32_t;

// All conversions are explicit: the arguments of a node have the dtype that it runs in.
struct Node {
  Op op;
  DType dtype;
  std::array<NodeId, 3> args = {};
  uint64_t payload = 0;  // an input's index, a constant's bits, or `dims`

  bool reduces() const { return traits(op).reduces(); }
  bool gathers() const { return traits(op).gathers(); }
  DimMask dims() const { return reduces() || gathers() ? payload : 0; }
  std::span<const NodeId> arguments() const { return {args.data(), size_t(traits(op).arity)}; }
  auto operator<=>(const Node&) const = default;
};

struct ProgramInput {
  DType dtype;
  Kind kind;
  DimMask dim = 0;  // of an iota
};

// A gather has the shape that its index broadcasts to with the table's other dims.
struct ProgramGather {
  NodeId node;
  int table, index;  // inputs
  DimMask dim;
  bool wraps;
};

// Some of a program's inputs, reductions and gathers, by their indices.
struct Dependencies {
  std::vector<int> inputs, reductions, gathers;
  int like_argument_of = -1;  // a reduction whose argument always has the shape that they give
};

// A value has the shape that its direct dependencies broadcast to: those that it does not reach
// through a reduction, or as the table of a gather.
struct ProgramReduction {
  NodeId node;
  Dependencies direct;  // of its argument
};

struct ProgramOutput {
  NodeId node;
  DType dtype;
  DimMask squeezed = 0;  // the dims of size 1 that its tensor lacks
  Dependencies direct = {}, all = {};

  // Whether it is a function of one reduction and of constants.
  bool finishes_reduction() const { return direct.inputs.empty() && direct.reductions.size() == 1; }
};

// Programs are interned and never freed, so an address identifies one.
struct Program {
  std::vector<ProgramInput> inputs;
  std::vector<Node> nodes;  // arguments before their users, and nothing unused
  std::vector<ProgramOutput> outputs;

  // `intern` works these out, and the dependencies of the outputs.
  std::string text = {};
  std::vector<Extent> extents = {};  // of each node
  std::vector<ProgramReduction> reductions = {};
  std::vector<ProgramGather> gathers = {};
  bool reads_every_input = false;  // and not only for its shape

  bool only_copies() const {
    return inputs.size() == 1 && nodes.size() == 1 && outputs.size() == 1;
  }
  const Node& node_of(const ProgramReduction& reduction) const { return nodes[reduction.node]; }
};

// Drops the nodes that no output needs, and returns the one copy of the result.
const Program& intern(Program program);

// Appends the dims that each further node of `program` varies along.
void extend_varying_dims(const Program& program, const std::vector<DimMask>& of_inputs,
                         std::vector<DimMask>& of_nodes);

// The value of a constant node.
double constant_value(const Node& node);

}  // namespace singe
