// For one new token: norms each head of q and k, turns them, and writes k and v to their caches at
// `lengths - 1`. The tables have an entry for each pair of channels that turns, and may have none.
#include "plan/rope_append.h"

#include "backend/backend.h"
#include "dispatch/definition.h"
#include "plan/decode_attention.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// Where the arguments are. Those of queries, keys and values follow each other.
enum {
  kOutputs = 0,
  kInputs = 3,
  kCos = 6,
  kSin,
  kLengths,
  kNormWeights,
  kEps = 11,
  kWeightOffsets = 13,
  kInterleaved = 15
};

void check(const Call& call) {
  const Tensor &q = call.tensor(kInputs), &k_cache = call.tensor(kOutputs + 1),
               &cos = call.tensor(kCos);
  SINGE_REQUIRE(q.dim() == 4 && k_cache.dim() == 4 && cos.dim() == 3,
                "expected q and its cache to have 4 dims and cos 3, but got shapes ", q.sym_sizes(),
                ", ", k_cache.sym_sizes(), " and ", cos.sym_sizes());
  const SymInt batch = q.sym_size(0), key_heads = k_cache.sym_size(1),
               capacity = k_cache.sym_size(2), size = q.sym_size(3);
  SINGE_REQUIRE(size % 2 == 0 && size <= kLargestHeadSize && capacity <= kLongestCache,
                "expected an even head size of at most ", kLargestHeadSize,
                ", and at most 2^30 keys, but got ", size, " and ", capacity);
  const ScalarType type = q.scalar_type(), index = call.tensor(kLengths).scalar_type();
  SINGE_REQUIRE_AS(Unsupported,
                   computed(dtype_of(type)) == DType::F32 && is_in(dtype_of(type), kFloat) &&
                       cos.is_floating_point(),
                   "expected q of float16, bfloat16 or float32 and a floating-point cos, but got ",
                   name_of(type), " and ", name_of(cos.scalar_type()));
  SINGE_REQUIRE(index == at::kLong || index == at::kInt,
                "expected lengths of int64 or int32, but got ", name_of(index));

  const auto require = [&](int at, const char* name, c10::SymIntArrayRef sizes, ScalarType dtype) {
    if (call.arguments[at].isNone()) return;
    require_sizes(call.tensor(at), sizes, name);
    SINGE_REQUIRE(call.tensor(at).scalar_type() == dtype, "expected ", name, " of ", name_of(dtype),
                  ", but got ", name_of(call.tensor(at).scalar_type()));
  };
  for (const int at : {kInputs, kOutputs}) require(at, "q", {batch, q.sym_size(1), 1, size}, type);
  for (const int kind : {1, 2}) {
    require(kInputs + kind, "k and v", {batch, key_heads, 1, size}, type);
    require(kOutputs + kind, "caches", {batch, key_heads, capacity, size}, type);
    require(kNormWeights + kind - 1, "a norm's weight", {size}, type);
  }
  const SymInt pairs = cos.sym_size(2);
  SINGE_REQUIRE(pairs * 2 <= size, "expected cos to have at most an entry for each pair of ", size,
                " channels, but got ", pairs);
  for (const int at : {kCos, kSin})
    require(at, "cos and sin", {is_one(cos.sym_size(0)) ? 1 : batch, 1, pairs}, cos.scalar_type());
  require(kLengths, "lengths", {batch}, index);
}

RopeAppend describe(const Call& call) {
  const Tensor &q = call.tensor(kInputs), &k_cache = call.tensor(kOutputs + 1);
  const DType dtype = dtype_of(q.scalar_type());
  const auto view = [&](int at) { return view_of(call.tensor(at), 4); };
  const auto with_batch_from = [&](int at, int dim) {
    View own = view(at);
    std::swap(own.strides[dim], own.strides[kBatch]);
    return own;
  };
  const auto weight = [&](int at) -> OptionalHeads {
    return {dtype, call.arguments[at].isNone() ? std::nullopt : std::optional(view(at))};
  };
  const auto pair = [&](int at) {
    return std::array{float(call.arguments[at].toDouble()),
                      float(call.arguments[at + 1].toDouble())};
  };
  return {.dtype = dtype,
          .angle = dtype_of(call.tensor(kCos).scalar_type()),
          .length = dtype_of(call.tensor(kLengths).scalar_type()),
          .batch = q.size(0),
          .query_heads = q.size(1),
          .key_heads = k_cache.size(1),
          .head_size = q.size(3),
          .turned_pairs = call.tensor(kCos).size(2),
          .capacity = k_cache.size(2),
          .interleaved = call.arguments[kInterleaved].toBool(),
          .eps = pair(kEps),
          .weight_offsets = pair(kWeightOffsets),
          .inputs = {view(kInputs), view(kInputs + 1), view(kInputs + 2)},
          .outputs = {view(kOutputs), view(kOutputs + 1), view(kOutputs + 2)},
          .norm_weights = {weight(kNormWeights), weight(kNormWeights + 1)},
          .cos = with_batch_from(kCos, kHeads),
          .sin = with_batch_from(kSin, kHeads),
          .lengths = with_batch_from(kLengths, kChannels)};
}

void append_portably(const Call& call) {
  const auto normed = [&](int kind) {
    const Tensor x = call.tensor(kInputs + kind).to(at::kFloat);
    const IValue& weight = call.arguments[kNormWeights + kind];
    if (weight.isNone()) return x;
    return call_op("rms_norm", {x, weight, call.arguments[kEps + kind],
                                call.arguments[kWeightOffsets + kind]})[0];
  };
  const Tensors turned =
      call_op("rope", {normed(0), normed(1), call.tensor(kCos), call.tensor(kSin),
                       call.arguments[kInterleaved], call.tensor(kCos).sym_size(2) * 2});
  const Tensor positions = call.tensor(kLengths).unsqueeze(1) - 1;
  SINGE_REQUIRE_AS(BadIndex, positions.ge(0).all().item<bool>(), "expected lengths of at least 1");
  call_op("kv_append.Tensor", {call.tensor(kOutputs + 1), call.tensor(kOutputs + 2), turned[1],
                               call.tensor(kInputs + 2), positions});
  call.tensor(kOutputs).copy_(turned[0]);
}

void rope_append(Call& call) {
  check(call);
  TensorRefs sources;
  for (const IValue& argument : call.arguments.slice(kInputs)) {
    if (argument.isTensor()) sources.push_back(&argument.toTensor());
  }
  const c10::Device device = common_device(sources);
  for (int kind = 0; kind < 3; ++kind) {
    const Tensor& output = call.tensor(kOutputs + kind);
    call.result({Sizes(output.sym_sizes()), {}}, output.scalar_type(), device, {sources});
  }
  const auto solve = [&](Backend& backend) {
    if (call.tensor(kInputs).numel() + call.tensor(kInputs + 1).numel() > 0)
      backend.solve(describe(call), device);
  };
  solve_or_decompose(device, solve, [&] { append_portably(call); });
}

}  // namespace

void define_rope_append(Registry& registry) {
  registry.define({
      .name = "rope_append",
      .overload = "",
      .parameters =
          "Tensor(a!) q_out, Tensor(b!) k_cache, Tensor(c!) v_cache, Tensor q, Tensor k, Tensor v, "
          "Tensor cos, Tensor sin, Tensor lengths, Tensor? q_weight, Tensor? k_weight, "
          "float q_eps, float k_eps, float q_offset, float k_offset, bool interleaved",
      .returns = "()",
      .run = rope_append,
      .writes = Writes::kGiven,
  });
}

}  // namespace singe
