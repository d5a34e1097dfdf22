// The derivative of each operation and combiner. A partial derivative of a scalar function is its
// own transpose, so one rule serves both the backward and the forward mode.
#pragma once

#include "program/builder.h"

namespace singe {

// `seed` times the derivative of `result = op(arguments)` by argument `which`.
Value partial(Op op, int which, Value seed, std::span<const Value> arguments, Value result);

// A reduction over the same dims that the derivative of another one needs.
struct Statistic {
  Combiner combiner;
  Value value;
  double order = 0;
};

// The statistic of `x` that comes after those `known`, if `output` needs another.
std::optional<Statistic> next_statistic(const ProgramOutput& output, Value x,
                                        std::span<const Value> known);

// `seed` times the derivative of a reduction by its element `x`. `parameter` is the order of a
// norm, and otherwise the number of elements.
Value partial(const ProgramOutput& output, Value seed, Value x, Value parameter,
              std::span<const Value> statistics);

}  // namespace singe
