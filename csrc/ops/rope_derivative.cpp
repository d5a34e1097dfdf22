#include "apply/application.h"
#include "ops/derivatives.h"
#include "ops/rope.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// The result is linear in q and k, and apart from the channels that pass through, in cos and sin.
struct RopeDerivative {
  bool interleaved, transposed, input_tokens_first, result_tokens_first;
  ScalarType input_type;
  SymInt rotary_dim;

  Tensors turn(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin, bool back,
               bool tokens_first) const {
    return call_op("_rope_like",
                   {q, k, cos, sin, interleaved, transposed != back, tokens_first, rotary_dim});
  }

  static Tensor filled(const Tensor& like, int value) {
    return like.new_full({}, value).expand_as(like);
  }

  // The sum of `a * b` over the heads, and over the channels that share an entry of the table.
  Tensor table_gradient(const Tensors& a, const Tensors& b, const Tensor& table) const {
    const SymInt width = table.sym_size(-1), sharing = known_equal(width, rotary_dim) ? 1 : 2;
    const Sizes split = interleaved ? Sizes{width, sharing} : Sizes{sharing, width};
    const auto joined = [&](const Tensors& heads) {
      const Tensor all = call_op("concat", {Tensors{heads[0], heads[1]}, 1})[0];
      return all.slice_symint(-1, 0, rotary_dim).unflatten_symint(-1, split);
    };
    const ScalarType wide = scalar_type_of(computed(dtype_of(b[0].scalar_type())));
    const Tensor products = call_op("mul", {in_dtype(joined(a), wide), joined(b)})[0];
    const Tensor aligned = table.unsqueeze(-3).unsqueeze(interleaved ? -1 : -2);
    const DimMask dims = repeated_dims(aligned.sym_sizes(), products.sym_sizes());
    return sum_over(products, dims, true, table.scalar_type()).view_as(table);
  }

  Tensors backward(const Tensors& inputs, Tensors gradients, const TensorFlags& wanted,
                   const std::array<Sizes, 2>& sizes) const {
    const Tensor &cos = inputs[2], &sin = inputs[3];
    for (const int missing : {0, 1}) {
      if (!gradients[missing].defined())
        gradients[missing] = gradients[1 - missing].new_zeros({}).expand_symint(sizes[missing]);
    }
    Tensors results(4);
    if (wanted[0] || wanted[1]) {
      const Tensors back = turn(gradients[0], gradients[1], cos, sin, true, input_tokens_first);
      for (const int i : {0, 1}) results[i] = in_dtype(back[i], input_type);
    }
    if (wanted[2]) results[2] = table_gradient(inputs, gradients, cos);
    if (wanted[3]) {
      // Turning by a right angle leaves just the term that the sine multiplies.
      const Tensors& turning = transposed ? gradients : inputs;
      const Tensors turned =
          turn(turning[0], turning[1], filled(cos, 0), filled(sin, 1), transposed, false);
      results[3] = table_gradient(transposed ? inputs : gradients, turned, sin);
    }
    return results;
  }

  Tensors forward(const Tensors& inputs, Tensors tangents) const {
    const bool tables_move = tangents[2].defined() || tangents[3].defined();
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!tangents[i].defined()) tangents[i] = filled(inputs[i], 0);
    }
    Tensors results =
        turn(tangents[0], tangents[1], inputs[2], inputs[3], false, result_tokens_first);
    if (!tables_move) return results;
    const SymInt passed = inputs[0].sym_size(-1) - rotary_dim;
    const Tensors moved =
        turn(inputs[0].slice_symint(-1, 0, rotary_dim), inputs[1].slice_symint(-1, 0, rotary_dim),
             tangents[2], tangents[3], false, false);
    for (const int i : {0, 1}) {
      results[i] = call_op("add", {results[i], pad_with_zeros(moved[i], {0, passed}), 1})[0];
    }
    return results;
  }
};

}  // namespace

Derivative derive_rope(Arguments arguments, const TensorFlags& wanted) {
  const Rope rope(arguments);
  const RopeDerivative formulas = {rope.interleaved,          rope.transposed,
                                   rope.q_has_tokens_first(), rope.tokens_first,
                                   rope.q.scalar_type(),      rope.rotary_dim};
  const std::array<Sizes, 2> sizes = {Sizes(rope.q.sym_sizes()), Sizes(rope.k.sym_sizes())};
  const bool of_tables = wanted[2] || wanted[3];
  return {{of_tables, of_tables, true, true},
          [formulas, sizes](const Tensors& inputs, const Tensors& gradients,
                            const TensorFlags& needed) {
            return formulas.backward(inputs, gradients, needed, sizes);
          },
          std::bind_front(&RopeDerivative::forward, formulas),
          {!wanted[0] && !of_tables, !wanted[1] && !of_tables}};
}

}  // namespace singe
