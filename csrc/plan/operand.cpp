#include "plan/operand.h"

#include <bit>

namespace singe {
namespace {

uint64_t or_of_outer(const Dims& strides) {
  uint64_t mask = 0;
  for (int dim = 1; dim < strides.size(); ++dim) mask |= strides[dim];
  return mask;
}

Runs strided_runs(const Problem& problem, const Operand& operand) {
  const Merged merged(problem, operand.view);
  const uint64_t boundaries = merged.sizes.size() > 1 ? merged.sizes[0] : 0;
  const uint64_t first = operand.view.address / size_of(operand.dtype);
  return {merged.strides[0], merged.sizes[0], first | or_of_outer(merged.strides) | boundaries,
          boundaries};
}

// Each row may be at another position, which only `positions` knows.
Runs indexed_runs(const Problem& problem, const Operand& table, const Operand& positions) {
  Runs runs = strided_runs(problem, table);
  runs.length = std::min(runs.length, Merged(problem, positions.view).sizes[0]);
  runs.boundaries |= problem.dims[0].size;
  runs.starts |= runs.boundaries | table.view.indexed_stride;
  if (positions.view.strides[0] != 0) runs.stride = -1;
  return runs;
}

Runs concatenated_runs(const Problem& problem, const Operand& operand) {
  const Dim& inner = problem.dims[0];
  const bool cuts_rows = inner.role == Role::kConcatenated;
  Runs runs = {1, cuts_rows ? inner.size / std::ssize(operand.pieces) : inner.size, 0, 0};
  int64_t total = 0, strided = 0;
  for (const View& piece : operand.pieces) {
    if (cuts_rows) runs.boundaries |= total;
    runs.starts |= piece.address / size_of(operand.dtype) | or_of_outer(piece.strides);
    total += piece.extent;
    if (piece.strides[0] != 1) strided += piece.extent;
  }
  if (problem.rank() > 1) runs.boundaries |= inner.size;
  runs.starts |= runs.boundaries;
  // Every pack of a strided piece goes to the scalar tail, which pays only while those are few.
  if (strided > 0) runs.boundaries |= 1;
  if (strided > total / 8) runs.stride = -1;
  return runs;
}

Runs padded_runs(const Problem& problem, const Operand& operand) {
  const Dim& inner = problem.dims[0];
  const View& view = operand.view;
  Runs runs = {view.strides[0], inner.size, 0, uint64_t(inner.size)};
  if (inner.role == Role::kPadded) {
    runs.length = std::min(inner.size, inner.source_size);
    runs.boundaries |= inner.before | inner.source_size;
  }
  runs.starts = view.address / size_of(operand.dtype) | or_of_outer(view.strides) | runs.boundaries;
  const bool mirrors = inner.role == Role::kPadded &&
                       (operand.border == Border::kReflect || operand.border == Border::kReplicate);
  if (mirrors || operand.layout == Layout::kPadGradient) runs.boundaries |= 1;
  // A mirrored border has no runs, so a wide one leaves too few.
  if (runs.stride == 0 || (mirrors && (inner.size - inner.source_size) * 16 > inner.size))
    runs.stride = -1;
  return runs;
}

void add_strided(Launch& launch, const Problem& problem, const Operand& operand,
                 bool is_general = false) {
  Merged merged(problem, operand.view);
  if (is_general && merged.sizes.size() > 1) merged.extend_to(3);
  launch.spell("Strided<", traits(operand.dtype).device_type, ", ", merged.sizes.size(), ">");
  launch.put_bound_pair(operand.view.slot, operand.view.address);
  launch.put_offsets(merged.sizes, merged.strides);
}

void add_matrix(Launch& launch, const Problem& problem, const Operand& operand, int packed_rank,
                bool is_general) {
  Merged packed, other;
  for (int dim = 0; dim < problem.rank(); ++dim) {
    (dim < packed_rank ? packed : other).append(problem.dims[dim].size, operand.view.strides[dim]);
  }
  other.extend_to(is_general ? 2 : 1);
  launch.spell("Matrix<", traits(operand.dtype).device_type, ", ", packed.sizes.size(), ", ",
               other.sizes.size(), ">");
  launch.put_bound_pair(operand.view.slot, operand.view.address);
  launch.put_offsets(packed.sizes, packed.strides);
  launch.put_offsets(other.sizes, other.strides);
}

// The constant cache answers sooner than L1, which is what a small problem waits for. But it serves
// a warp's different pieces one at a time.
bool diverges(const Problem& problem, int64_t pieces, int width) {
  int64_t lap = 1;  // the elements that go by before the first piece comes again
  for (int d = 0; d <= problem.dim_with(Role::kConcatenated); ++d) lap *= problem.dims[d].size;
  const int64_t met_by_a_warp = std::min(pieces, kWarpSize * width * pieces / lap);
  return met_by_a_warp > (problem.elements() < 1 << 22 ? 4 : 2);
}

// Few capacities make few kernels. But each launch copies the whole table, so a large one is tight.
int capacity_for(int pieces, int rank) {
  constexpr int kMostSpareWords = 256;
  const int tight = std::bit_ceil(unsigned(pieces));
  const bool is_between = tight > 4 && std::countr_zero(unsigned(tight)) % 2 == 1;
  return is_between && tight * (rank + 4) <= kMostSpareWords ? 2 * tight : tight;
}

void add_concatenated(Launch& launch, const Problem& problem, const Operand& operand,
                      bool is_general) {
  const int count = operand.pieces.size(), capacity = capacity_for(count, problem.rank());
  const int64_t largest = std::ranges::max_element(operand.pieces, {}, &View::extent)->extent;
  int64_t first = 0, lag = 0;  // of the piece that dividing by `largest` guesses
  for (int p = 0; capacity > 4 && p < count; first += operand.pieces[p++].extent) {
    lag = std::max(lag, p - first / largest);
  }
  const int dim = problem.dim_with(Role::kConcatenated);
  launch.spell("Concatenated<", traits(operand.dtype).device_type, ", ", problem.rank(), ", ", dim,
               ", ", capacity, ", ", capacity > 4 && lag == 0 && !is_general ? 1 : capacity,
               diverges(problem, count, launch.width) ? ", true>" : ", false>");
  const auto piece_at = [&](int p) -> const View& {
    return operand.pieces[std::min(p, count - 1)];
  };
  // Nothing reads a spare piece, so a call need not bind it.
  const auto put_address = [&](int p, int slot, uint64_t addend) {
    p < count ? launch.put_bound(slot, addend) : launch.put(uint64_t(0));
  };
  first = 0;
  for (int p = 0; p < capacity; first += piece_at(p++).extent) {
    const View& piece = piece_at(p);
    put_address(p, piece.slot, piece.address - first * piece.strides[dim] * size_of(operand.dtype));
    for (const int64_t stride : piece.strides) launch.put_index(stride);
  }
  for (int p = 0; p < capacity; ++p) put_address(p, piece_at(p).slot + 1, 0);
  first = 0;
  for (int p = 0; p < capacity; ++p) launch.put_index(p < count ? first += piece_at(p).extent : -1);
  for (const Dim& dim : problem.dims) launch.put_divider(dim.size);
  launch.put_divider(largest);
  launch.put_index(std::bit_ceil(unsigned(lag + 1)), true);
}

void add_padded(Launch& launch, const Problem& problem, const Operand& operand) {
  constexpr std::string_view kBorders[] = {"kConstant", "kReflect", "kReplicate", "kCircular"};
  // One row takes the kernel of many.
  const int rank = std::max(problem.rank(), operand.layout == Layout::kPadded ? 2 : 1);
  launch.spell(operand.layout == Layout::kPadded ? "Padded<" : "PadGradient<",
               traits(operand.dtype).device_type, ", ", rank,
               ", Border::", kBorders[static_cast<int>(operand.border)], ">");
  launch.put_bound_pair(operand.view.slot, operand.view.address);
  launch.put_bound_pair(operand.slot);
  for (int d = 0; d < rank; ++d) {
    const Dim dim = d < problem.rank() ? problem.dims[d] : Dim{1};
    launch.put_divider(dim.size);
    launch.put_index(dim.before);
    launch.put_index(dim.role == Role::kPadded ? dim.source_size : dim.size);
    launch.put_index(d < problem.rank() ? operand.view.strides[d] : 0);
  }
}

void add_layout(Launch& launch, const Problem& problem, const Operand& operand, int packed_rank,
                bool is_general = false) {
  const auto add_plain = [&](const Operand& plain) {
    packed_rank ? add_matrix(launch, problem, plain, packed_rank, is_general)
                : add_strided(launch, problem, plain, is_general);
  };
  launch.align(8);
  switch (operand.layout) {
    case Layout::kConcatenated: add_concatenated(launch, problem, operand, is_general); break;
    case Layout::kPadded:
    case Layout::kPadGradient: add_padded(launch, problem, operand); break;
    case Layout::kIota: launch.spell("Iota<"), add_plain(operand), launch.spell(">"); break;
    case Layout::kIndexed:
      launch.spell("Indexed<"), add_plain(operand), launch.spell(", ");
      add_strided(launch, problem, problem.inputs().back());
      launch.spell(">");
      launch.put_index(operand.view.extent);
      launch.put_index(operand.view.indexed_stride);
      break;
    case Layout::kGathered:
      launch.spell("Gathered<"), add_plain(table_of(operand));
      launch.spell(", "), add_plain(index_of(operand));
      launch.spell(operand.border == Border::kCircular ? ", true>" : ", false>");
      launch.put_index(operand.view.extent);
      launch.put_index(operand.view.indexed_stride);
      break;
    default: add_plain(operand);
  }
  launch.align(8);
}

}  // namespace

std::string_view name_of(Access access) {
  constexpr std::string_view kNames[] = {"kAligned",   "kResident", "kWindow",
                                         "kBroadcast", "kTwoRows",  "kScattered"};
  return kNames[static_cast<int>(access)];
}

std::string_view name_of(Walk walk) {
  constexpr std::string_view kNames[] = {"kEven", "kRagged", "kShifted", "kStriped"};
  return kNames[static_cast<int>(walk)];
}

Merged::Merged(const Problem& problem, const View& view) {
  append(problem.dims[0].size, view.strides[0]);
  for (int dim = 1; dim < problem.rank(); ++dim) append(problem.dims[dim].size, view.strides[dim]);
}

void Merged::append(int64_t size, int64_t stride) {
  if (!sizes.empty() && stride == sizes.back() * strides.back()) {
    sizes.back() *= size;
  } else {
    sizes.push_back(size);
    strides.push_back(stride);
  }
}

void Merged::extend_to(int rank) {
  while (sizes.size() < rank) sizes.push_back(1), strides.push_back(0);
}

Runs runs_of(const Problem& problem, const Operand& operand) {
  switch (operand.layout) {
    case Layout::kImmediate:
    case Layout::kPositions: return {0, problem.elements(), 0, 0};
    case Layout::kIndexed: return indexed_runs(problem, operand, problem.inputs().back());
    case Layout::kGathered: return indexed_runs(problem, table_of(operand), index_of(operand));
    case Layout::kIota:
    case Layout::kStrided: return strided_runs(problem, operand);
    case Layout::kConcatenated: return concatenated_runs(problem, operand);
    default: return padded_runs(problem, operand);
  }
}

Access access_for(const Operand& operand, const Runs& runs, int width, bool on_grid) {
  if (operand.layout == Layout::kIota && width == 1) return Access::kScattered;
  if (width == 1)
    return operand.layout == Layout::kPadGradient ? Access::kScattered : Access::kAligned;
  if (runs.stride == 0) return Access::kBroadcast;
  if (operand.layout == Layout::kIota)  // which has no address to align
    return runs.stride == 1 ? Access::kAligned : Access::kScattered;
  if (on_grid && runs.aligned(width)) return Access::kAligned;
  // A window shifts whole registers.
  const bool fills_a_word = width * size_of(operand.dtype) >= 4;
  return runs.stride == 1 && fills_a_word ? Access::kWindow : Access::kScattered;
}

bool is_congruent(const Operand& a, const Operand& b, int width) {
  const auto phase = [&](const Operand& o) { return o.view.address / size_of(o.dtype) % width; };
  return a.view.strides == b.view.strides && phase(a) == phase(b);
}

int widest_pack(const Program& program, std::span<const Operand> operands, int64_t length) {
  constexpr int kRegisterBytes = 256, kUnrolledNodes = 1024;
  // In a long row, too few packs cross its end to matter.
  const bool has_whole_packs = length % kPackBytes == 0 || length > kPackBytes * kPackBytes;
  int element_bytes = 0, largest = 0;
  for (const Operand& operand : operands) {
    const bool is_still = has_whole_packs && operand.has_order() && operand.view.strides[0] == 0;
    if (!operand.moves_packs() || is_still) continue;
    element_bytes += size_of(operand.dtype);
    largest = std::max(largest, size_of(operand.dtype));
  }
  int width = kPackBytes / (largest ? largest : largest_element(operands));
  while (width > 1 && (width * element_bytes > kRegisterBytes ||
                       width * std::ssize(program.nodes) > kUnrolledNodes)) {
    width /= 2;
  }
  return width;
}

int bytes_loaded(const Problem& problem, int width) {
  int streamed = 0, reused = 0;
  for (const Operand& input : problem.inputs()) {
    const bool strided = input.has_order();
    if (!input.moves_packs() || (strided && width > 1 && input.view.strides[0] == 0)) continue;
    (strided && is_left_to_caches(problem, input) ? reused : streamed) +=
        width * size_of(input.dtype);
  }
  return streamed > 0 ? streamed : reused;
}

void add_input(Launch& launch, const Problem& problem, int slot, Access access, int packed_rank,
               bool is_general) {
  const Operand& operand = problem.operands[slot];
  if (operand.layout == Layout::kImmediate || operand.layout == Layout::kPositions) {
    launch.spell("Immediate<", slot, ", ", traits(operand.dtype).device_type, ">");
    return launch.put_bound_pair(operand.slot);
  }
  launch.spell("Input<", slot, ", ");
  add_layout(launch, problem, operand, packed_rank, is_general);
  launch.spell(", ", name_of(access), ", ", launch.width, ">");
}

void add_output(Launch& launch, const Problem& problem, int slot, Access access, int packed_rank) {
  const Operand& operand = problem.outputs()[slot];
  if (operand.layout == Layout::kSummed) {
    launch.spell("Summed<", slot, ", ", traits(operand.dtype).device_type, ">");
    return launch.put_bound(operand.view.slot, operand.view.address);
  }
  launch.spell("Output<", slot, ", ");
  add_layout(launch, problem, operand, packed_rank);
  launch.spell(", ", name_of(access), ">");
}

void add_inputs(Launch& launch, const Problem& problem, std::span<const Access> access,
                int packed_rank, bool is_general) {
  launch.spell_list(access.size(), [&](int slot) {
    add_input(launch, problem, slot, access[slot], packed_rank, is_general);
  });
}

void add_outputs(Launch& launch, const Problem& problem, std::span<const Access> access,
                 int packed_rank) {
  launch.spell_list(access.size(), [&](int slot) {
    add_output(launch, problem, slot, access[slot], packed_rank);
  });
}

}  // namespace singe
