// A program: what to compute from one element of each input. Every kernel runs one.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "program/operation.h"

namespace singe {

// How much say a value has in promotion, least first. A `position` input is given a dim, and holds
// each element's coordinate along it.
enum class Kind : uint8_t { number, scalar, tensor, position };

constexpr bool is_given_a_number(Kind kind) {
  return kind == Kind::number || kind == Kind::position;
}

using NodeId = int32_t;

// All conversions are explicit: the arguments of a node have the dtype that it runs in.
struct Node {
  Op op;
  DType dtype;
  std::array<NodeId, 3> args = {};
  int64_t payload = 0;  // an input's position, or a constant's bits

  std::span<const NodeId> arguments() const { return {args.data(), size_t(traits(op).arity)}; }
  auto operator<=>(const Node&) const = default;
};

struct ProgramInput {
  DType dtype;
  Kind kind;
};

struct ProgramOutput {
  NodeId node;
  DType dtype;
  Combiner combiner = Combiner::none;
  double order = 0;              // of a norm
  std::vector<int> inputs = {};  // those that it depends on, which decide its shape
};

// Programs are interned and never freed, so an address identifies one.
struct Program {
  std::vector<ProgramInput> inputs;
  std::vector<Node> nodes;  // arguments before their users, and nothing unused
  std::vector<ProgramOutput> outputs;
  std::string text = {};
  int row_steps = 0;

  bool reduces() const { return outputs[0].combiner != Combiner::none; }
  bool only_copies() const {
    return inputs.size() == 1 && nodes.size() == 1 && outputs.size() == 1;
  }
};

// Drops the nodes that no output needs, and returns the one copy of the result.
const Program& intern(Program program);

// A program that reads some of a list of arguments: its input `i` is argument `sources[i]`.
struct Subprogram {
  const Program* program;
  std::vector<int> sources;
};

// The part of `program` that computes `outputs`.
const Subprogram& select(const Program& program, const std::vector<int>& outputs);

// The same program, less the inputs that it does not read.
Subprogram without_unused_inputs(const Program& program);

// `program`, with its only output converted to `dtype`.
const Program& converted(const Program& program, DType dtype);

// The program that converts one tensor, or copies it if the dtypes are equal.
const Program& conversion(DType from, DType to);

}  // namespace singe
