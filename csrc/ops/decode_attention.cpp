#include "plan/decode_attention.h"

#include "backend/backend.h"
#include "dispatch/definition.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// The checked arguments of a call. Those that it leaves out are undefined.
struct Attention {
  const Tensor &q, &k, &v;
  Tensor mask, lengths, sinks;
  std::optional<double> scale, softcap;
  std::optional<SymInt> window;

  explicit Attention(Arguments arguments)
      : q(arguments[0].toTensor()),
        k(arguments[1].toTensor()),
        v(arguments[2].toTensor()),
        mask(arguments[3].toOptional<Tensor>().value_or(Tensor())),
        lengths(arguments[4].toOptional<Tensor>().value_or(Tensor())),
        sinks(arguments[8].toOptional<Tensor>().value_or(Tensor())),
        scale(arguments[5].toOptional<double>()),
        softcap(arguments[7].toOptional<double>()),
        window(arguments[6].toOptional<SymInt>()) {
    check_heads();
    check_options();
  }

  Sizes score_sizes() const { return {q.sym_size(0), q.sym_size(1), q.sym_size(2), k.sym_size(2)}; }

  double scale_or_default() const {
    return scale ? *scale : 1 / std::sqrt(q.sym_size(3).guard_int(__FILE__, __LINE__));
  }

 private:
  void check_heads() const {
    SINGE_REQUIRE(q.dim() == 4 && k.dim() == 4,
                  "expected q and k of shape [batch, heads, length, head size], but got ",
                  q.sym_sizes(), " and ", k.sym_sizes());
    require_sizes(k, {q.sym_size(0), k.sym_size(1), k.sym_size(2), q.sym_size(3)}, "k");
    require_sizes(v, k.sym_sizes(), "v");
    SINGE_REQUIRE(k.sym_size(1).sym_gt(0).sym_and((q.sym_size(1) % k.sym_size(1).max(1)).sym_eq(0)),
                  "expected the key heads to divide the ", q.sym_size(1), " query heads, but got ",
                  k.sym_size(1));
    SINGE_REQUIRE(q.sym_size(2).sym_le(kMostDecodedTokens), "expected at most ", kMostDecodedTokens,
                  " query tokens, but got ", q.sym_size(2));
    SINGE_REQUIRE(q.sym_size(3).sym_le(kLargestHeadSize), "expected a head size of at most ",
                  kLargestHeadSize, ", but got ", q.sym_size(3));
    SINGE_REQUIRE(k.sym_size(2).sym_le(kLongestCache), "expected at most 2^30 keys, but got ",
                  k.sym_size(2));
    SINGE_REQUIRE_AS(Unsupported, is_in(dtype_of(q.scalar_type()), kFloat),
                     "expected a floating-point q, but got ", name_of(q.scalar_type()));
    SINGE_REQUIRE(k.scalar_type() == q.scalar_type() && v.scalar_type() == q.scalar_type(),
                  "expected k and v to have the dtype of q, ", name_of(q.scalar_type()),
                  ", but got ", name_of(k.scalar_type()), " and ", name_of(v.scalar_type()));
  }

  void check_options() const {
    if (mask.defined()) {
      SINGE_REQUIRE(is_in(dtype_of(mask.scalar_type()), kBool | kFloat),
                    "expected a mask of bool or floats, but got ", name_of(mask.scalar_type()));
      SINGE_REQUIRE(at::is_expandable_to(mask.sym_sizes(), score_sizes()),
                    "expected the mask to broadcast to ", c10::SymIntArrayRef(score_sizes()),
                    ", but got ", mask.sym_sizes());
    }
    if (lengths.defined()) {
      SINGE_REQUIRE(lengths.scalar_type() == at::kLong || lengths.scalar_type() == at::kInt,
                    "expected lengths of int64 or int32, but got ", name_of(lengths.scalar_type()));
      require_sizes(lengths, {q.sym_size(0)}, "lengths");
    }
    if (sinks.defined()) {
      SINGE_REQUIRE(is_in(dtype_of(sinks.scalar_type()), kFloat),
                    "expected floating-point sinks, but got ", name_of(sinks.scalar_type()));
      require_sizes(sinks, {q.sym_size(1)}, "sinks");
    }
    if (window)
      SINGE_REQUIRE(window->sym_ge(1), "expected a window of at least 1, but got ", *window);
    if (softcap)
      SINGE_REQUIRE(*softcap > 0 && std::isfinite(*softcap),
                    "expected a positive, finite softcap, but got ", *softcap);
  }
};

DecodeAttention describe(const Attention& a, const Tensor& out) {
  const DType dtype = dtype_of(a.q.scalar_type());
  // A 1-d tensor lies along `dim`. The dtype of one that is left out only names a kernel.
  const auto optional = [](const Tensor& tensor, DType otherwise,
                           int dim = kChannels) -> OptionalHeads {
    if (!tensor.defined()) return {otherwise};
    View view = view_of(tensor, 4);
    std::swap(view.strides[kChannels], view.strides[dim]);
    return {dtype_of(tensor.scalar_type()), view};
  };
  return {.dtype = dtype,
          .batch = a.q.size(0),
          .key_heads = a.k.size(1),
          .query_heads = a.q.size(1),
          .tokens = a.q.size(2),
          .capacity = a.k.size(2),
          .head_size = a.q.size(3),
          .window = std::min(a.window.value_or(kLongestCache).expect_int(), kLongestCache),
          .scale = a.scale_or_default(),
          .softcap = a.softcap,
          .q = view_of(a.q, 4),
          .k = view_of(a.k, 4),
          .v = view_of(a.v, 4),
          .out = view_of(out, 4),
          .mask = optional(a.mask, DType::Bool),
          .lengths = optional(a.lengths, DType::I64, kBatch),
          .sinks = optional(a.sinks, dtype, kHeads)};
}

Tensor attend_portably(const Attention& a) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  const ScalarType wide = scalar_type_of(computed(dtype_of(a.q.scalar_type())));
  const int64_t capacity = a.k.size(2), tokens = a.q.size(2), key_heads = a.k.size(1);
  const at::TensorOptions integers = a.q.options().dtype(at::kLong);
  const Tensor lengths = a.lengths.defined() ? a.lengths.to(at::kLong).view({-1, 1, 1, 1})
                                             : at::full({}, capacity, integers);
  const Tensor outside = lengths.masked_select(lengths.lt(0).logical_or(lengths.gt(capacity)));
  SINGE_REQUIRE_AS(BadIndex, outside.numel() == 0, "expected lengths from 0 to the cache's length ",
                   capacity, ", but got ", outside[0].item<int64_t>());

  const Tensor keys = at::arange(capacity, integers);
  const Tensor distances = lengths - tokens + at::arange(tokens, integers).unsqueeze(-1) - keys;
  const int64_t window = a.window.value_or(kLongestCache).expect_int();
  const Tensor is_hidden = distances.lt(0).logical_or(distances.ge(window));
  const Tensor values = a.v.to(wide).masked_fill(is_hidden.all(-2, true).transpose(-1, -2), 0);

  // The query heads that share a key head are the rows of one matrix.
  const auto by_key_head = [&](const Tensor& x) {
    return x.reshape({x.size(0), key_heads, x.size(1) / key_heads * tokens, x.size(3)});
  };
  Tensor scores = by_key_head(a.q.to(wide)).matmul(a.k.to(wide).mT()).view_symint(a.score_sizes()) *
                  a.scale_or_default();
  if (a.softcap) scores = (scores / *a.softcap).tanh() * *a.softcap;
  if (a.mask.defined())
    scores =
        a.mask.is_floating_point() ? scores + a.mask.to(wide) : at::where(a.mask, scores, kHidden);
  const Tensor sinks =
      a.sinks.defined() ? a.sinks.to(wide).view({-1, 1, 1}) : scores.new_full({}, kHidden);
  scores = at::cat(
      {scores.masked_fill(is_hidden, kHidden), sinks.expand({a.q.size(0), a.q.size(1), tokens, 1})},
      -1);
  const Tensor weights = scores.softmax(-1).masked_fill(scores.eq(kHidden).all(-1, true), 0);
  return by_key_head(weights.narrow(-1, 0, capacity)).matmul(values).view(a.q.sizes());
}

void decode_attention(Call& call) {
  const Attention attention(call.arguments);
  TensorRefs inputs;
  for (const IValue& argument : call.arguments) {
    if (argument.isTensor()) inputs.push_back(&argument.toTensor());
  }
  const Tensor out = call.result(dense_shape(Sizes(attention.q.sym_sizes())),
                                 attention.q.scalar_type(), common_device(inputs), {inputs});
  produce(
      out, [&] { return describe(attention, out); }, [&] { return attend_portably(attention); });
}

}  // namespace

void define_decode_attention(Registry& registry) {
  registry.define_with_out({
      .name = "decode_attention",
      .overload = "",
      .parameters = "Tensor q, Tensor k, Tensor v, Tensor? mask=None, *, Tensor? lengths=None, "
                    "float? scale=None, "
                    "SymInt? window=None, float? softcap=None, Tensor? sinks=None",
      .run = decode_attention,
      .returns_differentiable = [](Arguments) { return true; },
  });
}

}  // namespace singe
