#pragma once

#include "dispatch/definition.h"

namespace singe {

// The checked arguments of a rotary embedding.
struct Rope {
  const Tensor &q, &k, &cos, &sin;
  bool interleaved, transposed = false;
  bool tokens_first = false;  // the results lie in memory as [B, S, H, D]
  SymInt rotary_dim;          // the channels that turn
  bool half_width;            // the tables have an entry for each pair of those, and not for each

  // Before `rotary_dim`, the private op has `transposed`, and `tokens_first` (None to follow q).
  explicit Rope(Arguments arguments)
      : q(arguments[0].toTensor()),
        k(arguments[1].toTensor()),
        cos(arguments[2].toTensor()),
        sin(arguments[3].toTensor()),
        interleaved(arguments[4].toBool()) {
    check();
    read_rotary_dim(arguments.back());
    if (arguments.size() == 6) return;
    transposed = arguments[5].toBool();
    tokens_first = arguments[6].isNone() ? q_has_tokens_first() : arguments[6].toBool();
  }

  bool q_has_tokens_first() const { return SINGE_KNOWN(q.sym_stride(1).sym_lt(q.sym_stride(2))); }
  ScalarType result_type() const { return c10::promoteTypes(q.scalar_type(), cos.scalar_type()); }

  Shape result_shape(const Tensor& x) const;

 private:
  void check() const;
  void read_rotary_dim(const IValue& given);
};

Derivative derive_rope(Arguments arguments, const TensorFlags& wanted);

}  // namespace singe
