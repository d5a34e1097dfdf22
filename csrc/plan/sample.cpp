#include "plan/sample.h"

#include <bit>

#include "program/builder.h"

namespace singe {
namespace {

// As in kernels/sample.cuh and kernels/selection.cuh.
constexpr int kWarpBatch = 8 * kWarpSize;
constexpr int kSummaryBytes = 16, kTokenBytes = 8;
constexpr int kFixedSharedBytes = 8 * kWarpSize + 4 * 256 + 16;

// One block finishes a row, so it is as large as can be, unless most of its warps would be idle.
constexpr int kLargeBlock = 1024, kSmallBlock = 128;
constexpr int kLongestRowOfSmallBlock = 2048;

// torch on CUDA divides by a number in this way too.
const Program& scoring_program(DType dtype) {
  Builder builder;
  const Value logit = builder.cast(builder.input({dtype, Kind::tensor}), DType::F32);
  builder.output(apply(Op::mul, logit, builder.input({DType::F32, Kind::tensor})));
  return builder.finish();
}

}  // namespace

void lift(Sampling& s, Bindings& bindings) {
  bindings.add_to_key({int64_t(s.dtype), s.rows, s.vocabulary, s.filters.top_k > 0});
  for (View* view : {&s.logits, &s.noise, &s.drawn}) bindings.lift(*view);
  s.filters_slot = bindings.lift(std::bit_cast<std::array<std::byte, 16>>(s.filters));
}

void plan(const Sampling& s, const Target& target, std::vector<Launch>& launches) {
  const int64_t token_stride = s.logits.strides[0], row_stride = s.logits.strides[1];
  const int64_t reach = std::max(s.rows * s.vocabulary,
                                 (s.rows - 1) * row_stride + (s.vocabulary - 1) * token_stride);
  Launch launch("sample", scoring_program(s.dtype), reach > kLargestNarrowIndex);

  // Packs of logits and of float32 noise have the same width.
  const int element = size_of(s.dtype), widest = kPackBytes / std::max(element, 4);
  const bool packs =
      token_stride == 1 && (s.vocabulary | row_stride | s.logits.address / element) % widest == 0;
  launch.width = packs ? widest : 1;
  launch.pack_bytes = launch.width * element;
  launch.threads = s.vocabulary > kLongestRowOfSmallBlock ? kLargeBlock : kSmallBlock;
  launch.resident_blocks = kLargeBlock / launch.threads;  // it spills if it aims for more
  launch.shared_bytes = kFixedSharedBytes + launch.threads * kTokenBytes;

  // No more chunks than threads, and no more blocks than run at once.
  const int64_t chunk_length = round_up(divide_up(s.vocabulary, launch.threads), kWarpBatch);
  const int64_t chunks = divide_up(s.vocabulary, chunk_length);
  const int64_t splits = std::clamp<int64_t>(target.multiprocessors / s.rows, 1,
                                             divide_up(chunks, launch.threads / kWarpSize));
  const int64_t counters = round_up(s.rows, kSummaryBytes / 8);
  launch.blocks = s.rows * splits;
  launch.workspace_bytes = counters * 8 + s.rows * chunks * kSummaryBytes;

  launch.spell("Sample<Program, ", traits(s.dtype).device_type, ", ", launch.width,
               s.filters.top_k > 0 ? ", true>" : ", false>");
  for (const View* view : {&s.logits, &s.noise, &s.drawn})
    launch.put_bound(view->slot, view->address);
  launch.put_bound_pair(s.filters_slot);
  launch.put_bound_pair(kRendezvousSlot);
  for (const int64_t field : {row_stride, token_stride, counters}) launch.put_index(field);
  launch.put_divider(splits, true);
  for (const int64_t field : {s.vocabulary, chunks, chunk_length}) launch.put_index(field, true);
  launch.align(8);
  add_launch(std::move(launch), launches);
}

}  // namespace singe
