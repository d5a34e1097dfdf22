#include <bit>
#include <utility>

#include "plan/operand.h"
#include "plan/strategies.h"
#include "plan/tiling.h"

namespace singe {
namespace {

// Half as much was 10% slower for 1-byte elements on an H200, and twice as much no faster overall.
constexpr int kTileBytes = 16 << 10;
// A smaller problem lives in L2, and waits for a tile's barrier longer than for scattered reads.
constexpr int kSmallestTiled = 1 << 16;
constexpr int64_t kLargeInput = 4 << 20;

// Threads side by side then meet so few lines that L1 puts a spliced input in order.
constexpr int kNearElements = 8;
// With fewer elements, reading them across the grain takes less than the longer chain of latencies.
constexpr int kSmallestSpliced = 1 << 18;

bool is_spliced(const Operand& input) {
  return input.layout == Layout::kPadded || input.layout == Layout::kConcatenated;
}

// The dims as a spliced input lies in memory, with those that it is broadcast along last.
Order source_order(const Problem& problem) {
  const Dims strides = as_strided(problem).operands[0].view.strides;
  return order_by(problem.rank(), [&](int dim) { return uint64_t(strides[dim] - 1); });
}

// `strides` are in bytes.
void add_in_shared(Launch& launch, const Tiling& tiling, const Dims& strides, int64_t start) {
  Merged columns;
  for (int dim = 0; dim < tiling.run_rank; ++dim) columns.append(tiling.staged(dim), strides[dim]);

  // Threads side by side read `step` bytes apart. If 2^k divides it, bits k to k + 2 of the address
  // tell eight of them apart, and those above the bank row must come down into it.
  int64_t step = 0;
  for (int64_t dim = 0, column = launch.width; dim < columns.sizes.size(); ++dim) {
    step += column % columns.sizes[dim] * columns.strides[dim];
    column /= columns.sizes[dim];
  }
  const int k = step == 0 ? 0 : std::countr_zero(uint64_t(step));
  const int swizzle_mask = ((1 << std::min(k, 7)) - 1) & (kBankRow - kGranule);

  const bool wraps_once =
      columns.sizes.size() > 1 && launch.width > 2 && columns.sizes[0] >= launch.width - 1;
  launch.spell("InShared<", tiling.problem.rank(), ", ", tiling.run_rank, ", ",
               columns.sizes.size(), wraps_once ? ", true" : ", false",
               swizzle_mask ? ", true>" : ", false>");
  launch.put_offsets(columns.sizes, columns.strides, true);
  for (const int64_t stride : strides) launch.put_index(stride, true);
  launch.put_index(start, true);
  launch.put_index(std::max(k, 7) - 4, true);
  launch.put_index(swizzle_mask, true);
}

// These two give the input the shared memory from `start` on, and return how much.
int64_t add_staged(Launch& launch, const Tiling& tiling, int slot, int64_t start) {
  const Operand& input = tiling.problem.operands[slot];
  const std::string_view type = traits(input.dtype).device_type;
  if (input.layout == Layout::kImmediate) {
    launch.spell("Unstaged<", slot, ", ", type, ">");
    launch.put_bound_pair(input.slot);
    return 0;
  }
  const Staging staging(tiling, input);
  launch.spell("Staged<", slot, ", ", type, ", ", tiling.problem.rank(), ", ",
               staging.run_counts.size(),
               reads_ahead(tiling.problem, input) ? ", true, " : ", false, ");
  launch.put_bound_pair(input.view.slot, input.view.address);
  for (const int64_t stride : input.view.strides) launch.put_index(stride);
  launch.put_offsets(staging.run_counts, staging.global_pitch);
  launch.put_offsets(staging.run_counts, staging.shared_pitch, true);
  int64_t granules = staging.granules_per_run;
  for (const int64_t count : staging.run_counts) granules *= count;
  launch.put_index(staging.run_bytes, true);
  launch.put_index(granules, true);
  launch.put_divider(staging.granules_per_run, true);
  add_in_shared(launch, tiling, staging.shared_strides, start);
  launch.spell(">");
  launch.align(8);
  return staging.bytes;
}

int64_t add_spliced(Launch& launch, const Tiling& tiling, int slot, int64_t start) {
  const Order order = source_order(tiling.problem);
  Problem source = tiling.problem;
  reorder(source, order);
  const Operand& input = source.operands[slot];
  const int size = size_of(input.dtype), fast = order[0];

  int width = std::min<uint64_t>(kPackBytes / size, std::bit_ceil(uint64_t(tiling.staged(fast))));
  while (tiling.tiles(fast) > 1 && tiling.box[fast] % width != 0) width /= 2;
  Runs runs = runs_of(source, input);
  // However wide its mirrored borders are, the packs between them are worth having.
  if (input.layout == Layout::kPadded) runs.stride = input.view.strides[0];
  const Access access = access_for(input, runs, width, true);

  const int64_t packs_per_run = divide_up(tiling.staged(fast), width);
  Dims periods(source.rank(), 1), shared_strides(source.rank(), size), run_counts, run_periods;
  int64_t period = source.dims[0].size, packs = packs_per_run;
  for (int at = 1; at < source.rank(); period *= source.dims[at++].size) {
    const int dim = order[at];
    periods[dim] = period;
    shared_strides[dim] = packs * width * size;
    packs *= tiling.staged(dim);
    if (tiling.staged(dim) > 1)
      run_counts.push_back(tiling.staged(dim)), run_periods.push_back(period);
  }
  if (run_counts.empty()) run_counts = Dims(1, 1), run_periods = Dims(1, 0);

  launch.spell("Spliced<");
  const int written_width = std::exchange(launch.width, width);
  add_input(launch, source, slot, access);
  launch.width = written_width;
  launch.spell(", ", width, ", ", source.rank(), ", ", run_counts.size(), ", ");
  for (const int64_t each : periods) launch.put_index(each);
  launch.put_offsets(run_counts, run_periods);
  launch.put_index(source.elements());
  launch.put_divider(source.dims[0].size);
  launch.put_index(packs, true);
  launch.put_divider(packs_per_run, true);
  add_in_shared(launch, tiling, shared_strides, start);
  launch.spell(">");
  launch.align(8);
  return round_up(packs * width * size, kBankRow);
}

void add_tile_output(Launch& launch, const Tiling& tiling, int slot, Walk walk) {
  const Operand &output = tiling.problem.outputs()[slot], &anchor = tiling.problem.outputs()[0];
  const bool dense = output.view.strides[0] == 1;
  const bool aligned = walk == Walk::kShifted ? is_congruent(output, anchor, launch.width)
                                              : tiling.row_starts(output) % launch.width == 0;
  launch.spell("TileOutput<", slot, ", ", traits(output.dtype).device_type, ", ",
               tiling.problem.rank(), ", ",
               name_of(dense && aligned ? Access::kAligned : Access::kScattered), ">");
  launch.put_bound(output.view.slot, output.view.address);
  for (const int64_t stride : output.view.strides) launch.put_index(stride);
  launch.align(8);
}

// Blocks take tiles in this order of dims. Those that a large input is broadcast along come first,
// so that L2 serves the repeats.
Order block_order(const Problem& problem) {
  return order_by(problem.rank(), [&](int dim) {
    return std::ranges::none_of(problem.inputs(), [&](const Operand& input) {
      return footprint(problem, input) >= kLargeInput && input.view.strides[dim] == 0;
    });
  });
}

std::optional<Launch> plan_tiling(Tiling tiling) {
  const Problem& problem = tiling.problem;
  const Operand& anchor = problem.outputs()[0];
  // The last tiles of a spliced input may count its elements to over three times their number.
  const bool overhangs = is_spliced(problem.operands[0]) && problem.elements() >= 1 << 30;
  Launch launch("tile", *problem.program, needs_wide_index(problem) || overhangs);
  const uint64_t starts = tiling.row_starts(anchor);
  const uint64_t lengths =
      tiling.row_length() | tiling.run_scale * tiling.last_extent(tiling.run_rank - 1);
  int width = anchor.view.strides[0] == 1 ? widest_pack(*problem.program, problem.operands) : 1;
  while (width > 1 && (starts | lengths) % width != 0 && tiling.row_length() < 4 * width)
    width /= 2;
  const int sector = std::max(kSector / size_of(anchor.dtype), width);
  const bool cuts_rows = tiling.tiles(tiling.run_rank - 1) > 1 && anchor.view.strides[0] == 1;
  // Writing a sector from two blocks cost up to half the speed on an H100. But where the packs
  // are aligned, staging a whole further step of the row to avoid it cost a tenth.
  const bool hands_over_sectors = cuts_rows && tiling.row_length() >= 2 * sector &&
                                  (tiling.row_length() % sector == 0 || starts % width != 0);
  const int handover = hands_over_sectors ? sector : width;
  const Walk walk = starts % handover ? Walk::kShifted
                    : lengths % width ? Walk::kRagged
                                      : Walk::kEven;
  if (walk == Walk::kShifted && cuts_rows) {
    const int64_t lowest_bit = starts & -starts;
    tiling.halo = divide_up(handover - lowest_bit, tiling.run_scale);
  }
  launch.width = width;
  launch.pack_bytes = width * largest_element(problem.operands);

  launch.blocks = 1;
  Dims periods(problem.rank(), 1);
  for (const int dim : block_order(as_strided(problem))) {
    periods[dim] = std::exchange(launch.blocks, launch.blocks * tiling.tiles(dim));
  }
  for (int dim = 0; dim < problem.rank(); ++dim) {
    launch.put_divider(periods[dim], true);
    launch.put_divider(tiling.tiles(dim), true);
    launch.put_divider(tiling.box[dim], true);
    launch.put_index(tiling.last_extent(dim), true);
  }
  launch.put_index(tiling.rows, true);
  launch.put_index(tiling.run_scale, true);
  launch.put_divider(
      (cuts_rows ? round_up(tiling.row_length(), handover) : tiling.row_length()) / width, true);
  launch.put_index(handover, true);
  launch.put_index(anchor.view.strides[0] == 1 && (starts | lengths) % sector != 0, true);
  launch.align(8);

  launch.spell("Tile<Program, ", name_of(walk), ", ", width, ", ", tiling.run_rank, ", ",
               tiling.box_rank, ", ", problem.rank(), ", ");
  int64_t shared_bytes = 0;
  launch.spell_list(problem.inputs().size(), [&](int slot) {
    const auto add = is_spliced(problem.operands[slot]) ? add_spliced : add_staged;
    shared_bytes += add(launch, tiling, slot, shared_bytes);
  });
  if (shared_bytes > kMaxSharedBytes) return std::nullopt;
  launch.shared_bytes = shared_bytes;
  launch.spell(", ");
  launch.spell_list(problem.outputs().size(),
                    [&](int slot) { add_tile_output(launch, tiling, slot, walk); });
  launch.spell(">");
  return launch;
}

// Whether packs can be read along the fastest dim of a spliced input, and the output's order takes
// long to use up a sector of it.
bool gains_by_splicing(const Problem& problem) {
  const Order order = source_order(problem);
  Problem source = problem;
  reorder(source, order);
  const Operand& input = source.operands[0];
  // Each run is located by itself, which for a tiny one costs more than reading it from L2 again.
  const Dim& fast = source.dims[0];
  const bool is_tiny = fast.size <= 4 || fast.size * size_of(input.dtype) < kPackBytes;
  if (is_tiny || fast.role == Role::kConcatenated ||
      (input.layout == Layout::kConcatenated && runs_of(source, input).stride != 1)) {
    return false;
  }
  int slowest = 0;
  for (int64_t at = 0, bytes = size_of(input.dtype); at < source.rank() && bytes < kSector; ++at) {
    slowest = std::max(slowest, order[at]);
    bytes *= source.dims[at].size;
  }
  int64_t period = 1;
  for (int dim = 0; dim < slowest; ++dim) period *= problem.dims[dim].size;
  return period > kNearElements;
}

}  // namespace

bool wants_tiles(const Problem& problem) {
  if (problem.rank() == 1 ||
      problem.elements() * largest_element(problem.operands) < kSmallestTiled) {
    return false;
  }
  if (is_spliced(problem.operands[0]))
    return problem.elements() >= kSmallestSpliced && wants_tiles(as_strided(problem)) &&
           gains_by_splicing(problem);
  return only_strided(problem) && std::ranges::any_of(problem.inputs(), [&](const Operand& input) {
           return is_read_in_short_pieces(problem, input);
         });
}

std::optional<Launch> plan_tiles(const Problem& problem, const Target& target) {
  int64_t volume = kTileBytes / largest_element(problem.operands);
  // Enough tiles to go round, while each still gives its threads a pack.
  const int64_t least = int64_t(256) * kPackBytes / largest_element(problem.operands);
  while (volume > least && problem.elements() < volume * target.multiprocessors * 4) volume /= 2;
  for (; volume >= 256; volume /= 2) {
    if (std::optional<Launch> launch = plan_tiling(Tiling(problem, volume))) return launch;
  }
  return std::nullopt;
}

}  // namespace singe
