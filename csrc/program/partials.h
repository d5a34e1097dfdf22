// The derivatives of operations that are too long for a row of operation_table.h.
#pragma once

#include <functional>

#include "program/builder.h"

namespace singe {

// A rule gives `g` times the derivative of `y = operation(a, b, c)` by one argument. That is its
// own transpose, so one rule serves both the backward and the forward mode.
struct Partial {
  Value g, a, b, c, y;
  Value own, other;  // that argument, and the other of the first two
  int which;
  bool first;
  // Of a reduction: its dims, and the number of elements along them.
  DimMask dims;
  std::function<Value()> count;
};

// Zero, but still of the shape of `g`, and not NaN where that is infinite.
Value zero_like(Value g);

Value power_partial(Op op, const Partial& partial);
template <Op kOp>
Value power_partial(const Partial& partial) {
  return power_partial(kOp, partial);
}

Value atan2_partial(const Partial& partial);
Value extreme_partial(const Partial& partial);
Value norm_partial(const Partial& partial);

// Of x * sigmoid(inner), which both silu and the tanh form of gelu are.
Value gate_slope(Value inner, Value x_times_inner_slope);
Value gelu_slope(Value x);
Value gelu_tanh_slope(Value x);

// For each element, the product of the others along `dims`.
Value product_of_others(Value x, DimMask dims);

}  // namespace singe
