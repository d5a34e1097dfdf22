#include "ops/rope.h"

#include "backend/backend.h"
#include "plan/rotary.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

Rotation describe(const Rope& rope, c10::ArrayRef<Tensor> results) {
  const auto table_view = [](const Tensor& table) {
    View view = view_of(table, 4);
    std::swap(view.strides[2], view.strides[3]);  // it has no dim for the heads
    return view;
  };
  const c10::IntArrayRef sizes = rope.q.sizes();
  return {.input = dtype_of(rope.q.scalar_type()),
          .angle = dtype_of(rope.cos.scalar_type()),
          .interleaved = rope.interleaved,
          .transposed = rope.transposed,
          .half_width = rope.half_width,
          .batch = sizes[0],
          .query_heads = sizes[1],
          .key_heads = rope.k.size(1),
          .tokens = sizes[2],
          .head_size = sizes[3],
          .rotary_dim = rope.rotary_dim.expect_int(),
          .inputs = {view_of(rope.q, 4), view_of(rope.k, 4)},
          .outputs = {view_of(results[0], 4), view_of(results[1], 4)},
          .cos = table_view(rope.cos),
          .sin = table_view(rope.sin)};
}

Tensor turn_portably(const Rope& rope, const Tensor& x) {
  const ScalarType wide = scalar_type_of(computed(dtype_of(rope.result_type())));
  const SymInt& turned = rope.rotary_dim;
  const auto for_each_channel = [&](const Tensor& table) {
    const Tensor angles = table.to(wide).unsqueeze(-3);
    return rope.half_width ? at::stack({angles, angles}, rope.interleaved ? -1 : -2).flatten(-2)
                           : angles;
  };
  const Tensor cos = for_each_channel(rope.cos), sin = for_each_channel(rope.sin);
  const auto quarter_turn = [&](const Tensor& channels) {
    // As models write it. Triton reads a flip of the halves one element at a time.
    const Tensor first = rope.interleaved ? channels.slice_symint(-1, 0, turned, 2)
                                          : channels.slice_symint(-1, 0, turned / 2);
    const Tensor second = rope.interleaved ? channels.slice_symint(-1, 1, turned, 2)
                                           : channels.slice_symint(-1, turned / 2);
    return rope.interleaved ? at::stack({-second, first}, -1).flatten(-2)
                            : at::cat({-second, first}, -1);
  };
  const Tensor head = x.slice_symint(-1, 0, turned).to(wide);
  const Tensor y =
      head * cos + (rope.transposed ? -quarter_turn(head * sin) : quarter_turn(head) * sin);
  return known_equal(turned, x.sym_size(-1))
             ? y
             : at::cat(
                   {y.to(rope.result_type()), x.slice_symint(-1, turned).to(rope.result_type())},
                   -1);
}

void rope(Call& call) {
  const Rope rope(call.arguments);
  const TensorRefs inputs = {&rope.q, &rope.k, &rope.cos, &rope.sin};
  const c10::Device device = common_device(inputs);
  for (const Tensor* x : {&rope.q, &rope.k})
    call.result(rope.result_shape(*x), rope.result_type(), device, {inputs});
  const auto solve = [&](Backend& backend) {
    if (rope.q.numel() + rope.k.numel() > 0) backend.solve(describe(rope, call.results), device);
  };
  solve_or_decompose(device, solve, [&] {
    call.results[0].copy_(turn_portably(rope, rope.q));
    call.results[1].copy_(turn_portably(rope, rope.k));
  });
}

}  // namespace

void Rope::check() const {
  SINGE_REQUIRE(q.dim() == 4 && k.dim() == 4,
                "expected q and k of shape [batch, heads, length, head size], but got ",
                q.sym_sizes(), " and ", k.sym_sizes());
  const c10::SymIntArrayRef sizes = q.sym_sizes();
  require_sizes(k, {sizes[0], k.sym_size(1), sizes[2], sizes[3]}, "k");
  SINGE_REQUIRE(
      cos.dim() == 2 || cos.dim() == 3,
      "expected cos of shape [batch or 1, length, channels] or [length, channels], but got ",
      cos.sym_sizes());
  const Sizes table = {cos.dim() == 3 && !is_one(cos.sym_size(0)) ? sizes[0] : 1, sizes[2],
                       cos.sym_size(-1)};
  require_sizes(cos, c10::SymIntArrayRef(table).slice(3 - cos.dim()), "cos");
  require_sizes(sin, cos.sym_sizes(), "sin");
  SINGE_REQUIRE_AS(
      Unsupported,
      is_in(dtype_of(q.scalar_type()), kFloat) && is_in(dtype_of(cos.scalar_type()), kFloat),
      "expected floating-point q and cos, but got ", name_of(q.scalar_type()), " and ",
      name_of(cos.scalar_type()));
  SINGE_REQUIRE(k.scalar_type() == q.scalar_type() && sin.scalar_type() == cos.scalar_type(),
                "expected k to have the dtype of q and sin that of cos, but got k of ",
                name_of(k.scalar_type()), " and sin of ", name_of(sin.scalar_type()));
}

void Rope::read_rotary_dim(const IValue& given) {
  const SymInt width = cos.sym_size(-1), head_size = q.sym_size(3);
  rotary_dim = given.isNone() ? width : given.toSymInt();
  SINGE_REQUIRE((rotary_dim % 2).sym_eq(0).sym_and(rotary_dim.sym_le(head_size)), "expected ",
                given.isNone() ? "cos to have" : "rotary_dim to be",
                " an even number of channels, at most the head size ", head_size, ", but got ",
                rotary_dim);
  half_width = !known_equal(width, rotary_dim);
  SINGE_REQUIRE(!half_width || must_equal(width * 2, rotary_dim),
                "expected cos to have rotary_dim ", rotary_dim,
                " channels or half as many, but got ", width);
}

Shape Rope::result_shape(const Tensor& x) const {
  Sizes sizes(x.sym_sizes());
  if (!tokens_first) return dense_shape(std::move(sizes));
  std::swap(sizes[1], sizes[2]);
  Shape shape = dense_shape(std::move(sizes));
  std::swap(shape.sizes[1], shape.sizes[2]);
  std::swap(shape.strides[1], shape.strides[2]);
  return shape;
}

void define_rope(Registry& registry) {
  const std::string parameters =
      "Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved=False";
  const std::string rotary_dim = ", *, SymInt? rotary_dim=None";
  registry.define({"rope", "", parameters + rotary_dim, "(Tensor, Tensor)", rope, derive_rope});
  registry.define({"_rope_like", "",
                   parameters + ", bool transposed=False, bool? tokens_first=None" + rotary_dim,
                   "(Tensor, Tensor)", rope, derive_rope});
}

}  // namespace singe
