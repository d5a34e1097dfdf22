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

// Gives the input the shared memory from `start` on, and returns how much.
int64_t add_staged(Launch& launch, const Tiling& tiling, int slot, int64_t start) {
  const Operand& input = tiling.problem.operands[slot];
  const std::string_view type = traits(input.dtype).device_type;
  if (input.layout == Layout::kImmediate) {
    launch.spell("Unstaged<", slot, ", ", type, ">");
    launch.put_bound_pair(input.slot);
    return 0;
  }
  const Staging staging(tiling, input);
  Merged columns;
  for (int dim = 0; dim < tiling.run_rank; ++dim) {
    columns.append(tiling.staged(dim), staging.shared_strides[dim]);
  }

  // Threads side by side read `step` bytes apart. If 2^k divides it, bits k to k + 2 of the address
  // tell eight of them apart, and those above the bank row must come down into it.
  int64_t step = 0;
  for (int64_t dim = 0, column = launch.width; dim < columns.sizes.size(); ++dim) {
    step += column % columns.sizes[dim] * columns.strides[dim];
    column /= columns.sizes[dim];
  }
  const int k = step == 0 ? 0 : std::countr_zero(uint64_t(step));
  const int swizzle_mask = ((1 << std::min(k, 7)) - 1) & (kBankRow - kGranule);

  launch.spell("Staged<", slot, ", ", type, ", ", tiling.problem.rank(), ", ", tiling.run_rank,
               ", ", columns.sizes.size(), ", ", staging.run_counts.size(),
               swizzle_mask ? ", true" : ", false",
               reads_ahead(tiling.problem, input) ? ", true>" : ", false>");
  launch.put_bound_pair(input.view.slot, input.view.address);
  for (const int64_t stride : input.view.strides) launch.put_index(stride);
  launch.put_offsets(staging.run_counts, staging.global_pitch);
  launch.put_offsets(staging.run_counts, staging.shared_pitch, true);
  launch.put_offsets(columns.sizes, columns.strides, true);
  for (const int64_t stride : staging.shared_strides) launch.put_index(stride, true);
  int64_t granules = staging.granules_per_run;
  for (const int64_t count : staging.run_counts) granules *= count;
  for (const int64_t field : {start, staging.run_bytes, granules}) {
    launch.put_index(field, true);
  }
  launch.put_divider(staging.granules_per_run, true);
  launch.put_index(std::max(k, 7) - 4, true);
  launch.put_index(swizzle_mask, true);
  launch.align(8);
  return staging.bytes;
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
  Launch launch("tile", *problem.program, needs_wide_index(problem));
  const uint64_t starts = tiling.row_starts(anchor);
  const uint64_t lengths =
      tiling.row_length() | tiling.run_scale * tiling.last_extent(tiling.run_rank - 1);
  int width = anchor.view.strides[0] == 1 ? widest_pack(*problem.program, problem.operands) : 1;
  while (width > 1 && (starts | lengths) % width != 0 && tiling.row_length() < 4 * width)
    width /= 2;
  const int sector = std::max(kSector / size_of(anchor.dtype), width);
  const bool cuts_rows = tiling.tiles(tiling.run_rank - 1) > 1 && anchor.view.strides[0] == 1;
  while (cuts_rows && tiling.row_length() % width != 0) width /= 2;
  const bool whole_sectors = tiling.row_length() % sector == 0 && tiling.row_length() >= 2 * sector;
  const int handover = cuts_rows && whole_sectors ? sector : width;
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
  for (const int dim : block_order(problem)) {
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
  launch.put_divider(tiling.row_length() / width, true);
  launch.put_index(handover, true);

  launch.spell("Tile<Program, ", name_of(walk), ", ", width, ", ", tiling.run_rank, ", ",
               tiling.box_rank, ", ", problem.rank(), ", ");
  int64_t shared_bytes = 0;
  launch.spell_list(problem.inputs().size(), [&](int slot) {
    shared_bytes += add_staged(launch, tiling, slot, shared_bytes);
  });
  if (shared_bytes > kMaxSharedBytes) return std::nullopt;
  launch.shared_bytes = shared_bytes;
  launch.spell(", ");
  launch.spell_list(problem.outputs().size(),
                    [&](int slot) { add_tile_output(launch, tiling, slot, walk); });
  launch.spell(">");
  return launch;
}

}  // namespace

bool wants_tiles(const Problem& problem) {
  if (problem.rank() == 1 || !only_strided(problem) ||
      problem.elements() * largest_element(problem.operands) < kSmallestTiled) {
    return false;
  }
  return std::ranges::any_of(problem.inputs(), [&](const Operand& input) {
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
