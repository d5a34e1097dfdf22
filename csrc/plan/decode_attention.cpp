#include "plan/decode_attention.h"

#include <bit>
#include <climits>
#include <limits>

#include "program/algebra.h"

namespace singe {
namespace {

using namespace algebra;

constexpr int kQueriesOfTile = 8, kKeysOfWarp = 16;

// From a dot product, the scale, the soft cap and an element of the mask.
const Program& score_program(const DecodeAttention& a) {
  Builder builder;
  const Value dot = builder.input({computed(a.dtype), Kind::tensor});
  const Value scale = builder.input({DType::F64, Kind::number});
  const Value softcap = builder.input({DType::F64, Kind::number});
  const Value mask = builder.input({a.mask.dtype, Kind::tensor});
  Value score = dot * scale;
  if (a.softcap) score = apply(Op::tanh, score / softcap) * softcap;
  if (a.mask.view) {
    score = mask.dtype == DType::Bool ? where(mask, score, -std::numeric_limits<double>::infinity())
                                      : score + builder.cast(mask, score.dtype);
  }
  builder.output(score);
  return builder.finish();
}

}  // namespace

void lift(DecodeAttention& a, Bindings& bindings) {
  bindings.add_to_key({static_cast<int>(a.dtype), a.batch, a.key_heads, a.query_heads, a.tokens,
                       a.capacity, a.head_size, a.window, std::bit_cast<int64_t>(a.scale),
                       std::bit_cast<int64_t>(a.softcap.value_or(0))});
  for (View* view : {&a.q, &a.k, &a.v, &a.out}) bindings.lift(*view);
  for (OptionalHeads* optional : {&a.mask, &a.lengths, &a.sinks}) lift(*optional, bindings);
}

void plan(const DecodeAttention& a, const Target& target, std::vector<Launch>& launches) {
  const int64_t heads_per_key_head = a.query_heads / a.key_heads;
  const int64_t queries = heads_per_key_head * a.tokens, tiles = divide_up(queries, kQueriesOfTile);
  const int tile_size = std::bit_ceil<uint64_t>(std::min<int64_t>(queries, kQueriesOfTile));
  const int channels = round_up(a.head_size, 64), real_bytes = size_of(computed(a.dtype));
  const int64_t groups = a.batch * a.key_heads * tiles;

  int64_t reach = groups * tile_size * channels * target.multiprocessors;
  for (const View* view : {&a.k, &a.v})
    reach = std::max(reach, reach_of(*view, {a.head_size, a.capacity, a.key_heads, a.batch}));
  for (const View* view : {&a.q, &a.out})
    reach = std::max(reach, reach_of(*view, {a.head_size, a.tokens, a.query_heads, a.batch}));
  for (const OptionalHeads* optional : {&a.mask, &a.lengths, &a.sinks}) {
    if (optional->view)
      reach = std::max(reach,
                       reach_of(*optional->view, {a.capacity, a.tokens, a.query_heads, a.batch}));
  }
  Launch launch("decode_attention", score_program(a), reach > kLargestNarrowIndex);
  const bool aligned = a.head_size % 8 == 0 &&
                       std::ranges::all_of(std::array{&a.q, &a.k, &a.v}, [&](const View* view) {
                         return has_aligned_heads(*view, a.dtype, kPackBytes);
                       });

  // Wider heads need more registers: for 128 halves, 16 warps were 12 to 23% slower on an H200.
  // If the groups then outnumber the multiprocessors, three small blocks on each spare them a wave.
  const int head_bytes = aligned ? channels * size_of(a.dtype) : INT_MAX;
  const bool is_crowded = head_bytes == 256 && groups > target.multiprocessors;
  const int resident_warps = head_bytes <= 128 ? 16 : is_crowded ? 12 : 8;
  const int warp_bytes = tile_size * (channels + 4) * real_bytes;
  const int64_t keys = std::max<int64_t>(std::min(a.capacity, a.window + a.tokens), 1);
  // One large block on each multiprocessor leaves the fewest to merge. Smaller ones spread a short
  // cache further, and let more groups run at once.
  const bool is_long = groups * keys >= target.multiprocessors * resident_warps * kKeysOfWarp;
  const int wanted_warps = is_crowded                                    ? 4
                           : is_long && groups <= target.multiprocessors ? resident_warps
                                                                         : 8;
  const int warps = std::bit_floor<uint64_t>(std::min(wanted_warps, kMaxSharedBytes / warp_bytes));
  launch.resident_blocks = resident_warps / warps;
  // A second wave of blocks would cost about 5 µs on an H100, so there are only as many as fit.
  const int64_t splits =
      std::clamp<int64_t>(target.multiprocessors * launch.resident_blocks / groups, 1,
                          divide_up(keys, warps * kKeysOfWarp));

  launch.threads = warps * kWarpSize;
  launch.blocks = groups * splits;
  launch.shared_bytes = warps * warp_bytes;
  launch.width = aligned ? kPackBytes / size_of(a.dtype) : 1;
  launch.pack_bytes = launch.width * size_of(a.dtype);
  launch.accumulates = true;
  if (splits > 1)
    launch.workspace_bytes = round_up(groups, 4) * 8 + launch.blocks * tile_size * channels / 4 *
                                                           round_up(6 * real_bytes, 16);

  launch.spell("DecodeAttention<Program, ");
  for (const DType dtype : {a.dtype, a.mask.dtype, a.lengths.dtype, a.sinks.dtype})
    launch.spell(traits(dtype).device_type, ", ");
  launch.spell(channels, ", ", tile_size, ", ", aligned ? "true>" : "false>");
  for (const View* view : {&a.q, &a.k, &a.v, &a.out}) put_heads(launch, *view);
  for (const OptionalHeads* optional : {&a.mask, &a.lengths, &a.sinks})
    put_heads(launch, optional->view);
  launch.put(a.scale);
  launch.put(a.softcap.value_or(0));
  launch.put_bound_pair(kRendezvousSlot);
  for (const int64_t divisor : {tiles, splits, a.key_heads, a.tokens})
    launch.put_divider(divisor, true);
  for (const int64_t field : {groups, heads_per_key_head, a.capacity, a.head_size, a.window})
    launch.put_index(field, true);
  launch.align(8);
  add_launch(std::move(launch), launches);
}

}  // namespace singe
