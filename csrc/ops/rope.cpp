#include "ops/backend.h"
#include "ops/dtypes.h"
#include "ops/recipe.h"
#include "support/memo.h"

namespace singe {
namespace {

struct Rope {
  const Tensor &q, &k, &cos, &sin;
  bool interleaved, transposed = false;
  bool tokens_first = false;  // the results lie in memory as [B, S, H, D]

  // The private op has two more arguments: `transposed`, and `tokens_first` (None to follow q).
  explicit Rope(Arguments arguments)
      : q(arguments[0].toTensor()),
        k(arguments[1].toTensor()),
        cos(arguments[2].toTensor()),
        sin(arguments[3].toTensor()),
        interleaved(arguments[4].toBool()) {
    check();
    if (arguments.size() == 5) return;
    transposed = arguments[5].toBool();
    tokens_first = arguments[6].isNone() ? q_has_tokens_first() : arguments[6].toBool();
  }

  bool q_has_tokens_first() const { return SINGE_KNOWN(q.sym_stride(1).sym_lt(q.sym_stride(2))); }
  ScalarType result_type() const { return c10::promoteTypes(q.scalar_type(), cos.scalar_type()); }

  Shape result_shape(const Tensor& x) const {
    Sizes sizes(x.sym_sizes());
    if (!tokens_first) return dense_shape(std::move(sizes));
    std::swap(sizes[1], sizes[2]);
    Shape shape = dense_shape(std::move(sizes));
    std::swap(shape.sizes[1], shape.sizes[2]);
    std::swap(shape.strides[1], shape.strides[2]);
    return shape;
  }

 private:
  void check() const {
    SINGE_REQUIRE(q.dim() == 4 && k.dim() == 4,
                  "expected q and k of shape [batch, heads, length, head size], but got ",
                  q.sym_sizes(), " and ", k.sym_sizes());
    const c10::SymIntArrayRef sizes = q.sym_sizes();
    require_sizes(k, {sizes[0], k.sym_size(1), sizes[2], sizes[3]}, "k");
    SINGE_REQUIRE(
        cos.dim() == 2 || cos.dim() == 3,
        "expected cos of shape [batch or 1, length, channels] or [length, channels], but got ",
        cos.sym_sizes());
    const SymInt turned = cos.sym_size(-1);
    const Sizes table = {cos.dim() == 3 && !is_one(cos.sym_size(0)) ? sizes[0] : 1, sizes[2],
                         turned};
    require_sizes(cos, c10::SymIntArrayRef(table).slice(3 - cos.dim()), "cos");
    require_sizes(sin, cos.sym_sizes(), "sin");
    SINGE_REQUIRE((turned % 2).sym_eq(0).sym_and(turned.sym_le(sizes[3])),
                  "expected cos to have an even number of channels, at most the head size ",
                  sizes[3], ", but got ", turned);
    SINGE_REQUIRE_AS(
        Unsupported,
        is_in(dtype_of(q.scalar_type()), kFloat) && is_in(dtype_of(cos.scalar_type()), kFloat),
        "expected floating-point q and cos, but got ", name_of(q.scalar_type()), " and ",
        name_of(cos.scalar_type()));
    SINGE_REQUIRE(k.scalar_type() == q.scalar_type() && sin.scalar_type() == cos.scalar_type(),
                  "expected k to have the dtype of q and sin that of cos, but got k of ",
                  name_of(k.scalar_type()), " and sin of ", name_of(sin.scalar_type()));
  }
};

// `x * cos + partner * sin`, where the kernel has given the sine its sign.
const Program& turning_program(DType x, DType angle) {
  static auto& programs = *new Memo<std::pair<DType, DType>, const Program*>;
  return *programs.get(std::pair(x, angle), [&] {
    Builder builder;
    const DType result = promote(x, angle);
    std::vector<Value> inputs;
    for (const DType dtype : {x, angle, x, computed(angle)}) {
      inputs.push_back(builder.cast(builder.input({dtype, Kind::tensor}), computed(result)));
    }
    builder.output(builder.cast(
        apply(Op::fma, inputs[0], inputs[1], apply(Op::mul, inputs[2], inputs[3])), result));
    return &builder.finish();
  });
}

Problem describe(const Rope& rope, c10::ArrayRef<Tensor> results) {
  const DType x = dtype_of(rope.q.scalar_type()), angle = dtype_of(rope.cos.scalar_type());
  const c10::IntArrayRef sizes = rope.q.sizes();
  Problem problem = problem_over(turning_program(x, angle),
                                 {sizes[0], sizes[1] + rope.k.size(1), sizes[2], sizes[3]});
  problem.rotation = {true, rope.interleaved, rope.transposed, rope.cos.size(-1)};
  const auto add_heads = [&](const Tensor& queries, const Tensor& keys) {
    Operand& operand =
        problem.operands.emplace_back(dtype_of(queries.scalar_type()), Layout::kSpliced);
    operand.pieces = {view_of(queries, 4), view_of(keys, 4)};
    operand.pieces[0].extent = queries.size(1);
  };
  const auto add_table = [&](const Tensor& table) {
    Dims& strides = problem.operands.emplace_back(operand_of(table, angle, 4)).view.strides;
    std::swap(strides[2], strides[3]);
  };
  add_heads(rope.q, rope.k);
  add_table(rope.cos);
  problem.operands.emplace_back(x, Layout::kImmediate);  // the partners, which the kernel finds
  add_table(rope.sin);
  add_heads(results[0], results[1]);
  return problem;
}

Tensor turn_portably(const Rope& rope, const Tensor& x) {
  const ScalarType wide = scalar_type_of(computed(dtype_of(rope.result_type())));
  const SymInt turned = rope.cos.sym_size(-1);
  const Tensor cos = rope.cos.to(wide).unsqueeze(-3), sin = rope.sin.to(wide).unsqueeze(-3);
  const auto quarter_turn = [&](const Tensor& channels) {
    const int64_t dim = rope.interleaved ? -1 : -2;
    const Tensor pairs = channels.unflatten_symint(
        -1, rope.interleaved ? Sizes{turned / 2, 2} : Sizes{2, turned / 2});
    return at::stack({-pairs.select(dim, 1), pairs.select(dim, 0)}, dim).flatten(-2);
  };
  const Tensor head = x.slice_symint(-1, 0, turned).to(wide);
  const Tensor y =
      head * cos + (rope.transposed ? -quarter_turn(head * sin) : quarter_turn(head) * sin);
  return known_equal(turned, x.sym_size(-1))
             ? y
             : at::cat({y, x.slice_symint(-1, turned).to(wide)}, -1);
}

void rope(Call& call) {
  const Rope rope(call.arguments);
  const TensorRefs inputs = {&rope.q, &rope.k, &rope.cos, &rope.sin};
  const c10::Device device = common_device(inputs);
  for (const Tensor* x : {&rope.q, &rope.k})
    call.result(rope.result_shape(*x), rope.result_type(), device, {inputs});
  if (Backend* backend = backend_for(device)) {
    if (rope.q.numel() + rope.k.numel() > 0) backend->solve(describe(rope, call.results), device);
  } else if (!device.is_meta()) {
    call.results[0].copy_(turn_portably(rope, rope.q));
    call.results[1].copy_(turn_portably(rope, rope.k));
  }
}

// The result is linear in q and k, and apart from the channels that pass through, in cos and sin.
struct RopeDerivative {
  bool interleaved, transposed, input_tokens_first, result_tokens_first;
  ScalarType input_type;

  Tensors turn(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin, bool back,
               bool tokens_first) const {
    return call_op("_rope_like", {q, k, cos, sin, interleaved, transposed != back, tokens_first});
  }

  static Tensor filled(const Tensor& like, int value) {
    return like.new_full({}, value).expand_as(like);
  }

  // The sum over heads of `a * b`, for the channels that turn.
  static Tensor table_gradient(const Tensors& a, const Tensors& b, const Tensor& table) {
    const auto joined = [&](const Tensors& heads) {
      return call_op("concat", {Tensors{heads[0], heads[1]}, 1})[0].slice_symint(
          -1, 0, table.sym_size(-1));
    };
    const ScalarType wide = scalar_type_of(computed(dtype_of(b[0].scalar_type())));
    const Tensor products = call_op("mul", {call_op("cast", {joined(a), wide})[0], joined(b)})[0];
    const Reducing dims = repeated_dims(table.unsqueeze(-3).sym_sizes(), products.sym_sizes());
    return sum_over(products, dims, table.scalar_type()).view_as(table);
  }

  Tensors backward(const Tensors& inputs, Tensors gradients, const TensorFlags& wanted,
                   const std::array<Sizes, 2>& sizes) const {
    const Tensor &cos = inputs[2], &sin = inputs[3];
    for (const int missing : {0, 1}) {
      if (!gradients[missing].defined())
        gradients[missing] = gradients[1 - missing].new_zeros({}).expand_symint(sizes[missing]);
    }
    Tensors results(4);
    if (wanted[0] || wanted[1])
      results = turn(gradients[0], gradients[1], cos, sin, true, input_tokens_first);
    for (Tensor& result : results) {
      if (result.defined() && result.scalar_type() != input_type)
        result = call_op("cast", {result, input_type})[0];
    }
    results.resize(4);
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
    const SymInt turned = inputs[2].sym_size(-1), passed = inputs[0].sym_size(-1) - turned;
    const Tensors moved =
        turn(inputs[0].slice_symint(-1, 0, turned), inputs[1].slice_symint(-1, 0, turned),
             tangents[2], tangents[3], false, false);
    for (const int i : {0, 1}) {
      const Tensor whole =
          call_op("pad", {moved[i], c10::SymIntArrayRef{0, passed}, "constant", IValue()})[0];
      results[i] = call_op("add", {results[i], whole, 1})[0];
    }
    return results;
  }
};

Derivative derive_rope(Arguments arguments, const TensorFlags& wanted) {
  const Rope rope(arguments);
  const RopeDerivative formulas = {rope.interleaved, rope.transposed, rope.q_has_tokens_first(),
                                   rope.tokens_first, rope.q.scalar_type()};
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

}  // namespace

void define_rope(Registry& registry) {
  const std::string parameters =
      "Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved=False";
  registry.define({"rope", "", parameters, "(Tensor, Tensor)", rope, derive_rope});
  registry.define({"_rope_like", "",
                   parameters + ", bool transposed=False, bool? tokens_first=None",
                   "(Tensor, Tensor)", rope, derive_rope});
}

}  // namespace singe
