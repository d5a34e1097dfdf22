// The composite operations that are too long for a row of operation_table.h.
#pragma once

#include "program/builder.h"

namespace singe {

Value truth(Value x);

// `activation(gate) * up`.
Value gated(Op activation, Value gate, Value up);

// `a + alpha * b` or `a - alpha * b`, where `alpha` has no say in the dtype.
Value scaled(Op op, Value a, Value b, Value alpha);

Value clamped(Value x, Value min, Value max);
Value filled(Value x, Value mask, Value value);
Value nan_replaced(Value x, int replacement);

// An `order` that is not a constant must be finite and not zero.
Value vector_norm(Value x, Value order, DimMask dims);

}  // namespace singe
