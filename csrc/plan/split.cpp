#include "plan/split.h"

#include <bit>

#include "plan/operand.h"
#include "plan/strategies.h"

namespace singe {
namespace {

// Below this, one more launch costs more than reading across the grain.
constexpr int64_t kSmallestPartBytes = 512 << 10;
// A row whose elements lie no further apart, as in an RGB image, is read well enough as it lies.
constexpr int64_t kNearStride = 4;

// The problem over `count` pieces from `first` on, which start at `start` along the concatenated
// dim.
Problem pieces_of(const Problem& problem, size_t first, size_t count, int64_t start) {
  const int dim = problem.dim_with(Role::kConcatenated);
  Problem part = {problem.program, problem.dims, {}};
  for (const Operand& whole : problem.operands) {
    Operand& operand = part.operands.emplace_back(whole.dtype);
    if (whole.layout == Layout::kStrided) {
      operand.view = whole.view;
      operand.view.address += start * whole.view.strides[dim] * size_of(whole.dtype);
    } else if (count == 1) {
      operand.view = whole.pieces[first];
    } else {
      operand.layout = Layout::kConcatenated;
      operand.pieces.assign(&whole.pieces[first], &whole.pieces[first] + count);
    }
  }
  part.dims[dim] = {0, count == 1 ? Role::kPlain : Role::kConcatenated};
  for (const View& piece : part.operands[0].views()) part.dims[dim].size += piece.extent;
  return part;
}

bool is_worth_tiling(Problem part) {
  if (part.elements() * size_of(part.operands[0].dtype) < kSmallestPartBytes) return false;
  simplify(part, part.outputs()[0].view);
  // Parts that interleave finely in the output would each write fractions of its sectors.
  const int64_t row_bytes =
      runs_of(part, part.outputs()[0]).length * size_of(part.outputs()[0].dtype);
  return row_bytes >= kLineBytes && wants_tiles(part);
}

size_t most_pieces(const Problem& problem) {
  // Two tables of 64-bit fields at worst, and room for the rest.
  const size_t tables = problem.outputs()[0].layout == Layout::kConcatenated ? 2 : 1;
  const size_t piece_bytes = 16 + (problem.rank() + 3) * (needs_wide_index(problem) ? 8 : 4) + 4;
  return std::bit_floor((kMaxParameterBytes - 8192) / (tables * piece_bytes));
}

std::vector<Problem> split_concatenated(const Problem& problem) {
  const std::vector<View>& pieces = problem.operands[0].pieces;
  const int dim = problem.dim_with(Role::kConcatenated);
  const int64_t slice_bytes =
      problem.elements() / problem.dims[dim].size * size_of(problem.operands[0].dtype);
  const size_t most = pieces.size() > 2 ? most_pieces(problem) : 2;
  if (pieces.size() <= most && wants_tiles(problem)) return {};

  std::vector<bool> is_tiled;
  int64_t extents = 0, tiled_extents = 0;
  for (size_t p = 0; p < pieces.size(); extents += pieces[p++].extent) {
    is_tiled.push_back(pieces[p].extent * slice_bytes >= kSmallestPartBytes &&
                       is_worth_tiling(pieces_of(problem, p, 1, extents)));
    if (is_tiled[p]) tiled_extents += pieces[p].extent;
  }
  // Across the grain, each element takes a sector from L2. While those are fewer bytes than the
  // whole has, one launch was up to 1.6 times as fast as several on an H100.
  const bool tiles = tiled_extents * kSector > extents * size_of(problem.operands[0].dtype);

  std::vector<Problem> parts;
  size_t first = 0;
  int64_t first_start = 0, start = 0;
  const auto close_before = [&](size_t end) {
    if (end > first) parts.push_back(pieces_of(problem, first, end - first, first_start));
    first = end, first_start = start;
  };
  for (size_t p = 0; p < pieces.size(); ++p) {
    const bool alone = tiles && is_tiled[p];
    if (alone || p - first == most) close_before(p);
    start += pieces[p].extent;
    if (alone) close_before(p + 1);
  }
  if (!parts.empty()) close_before(pieces.size());
  return parts;
}

std::vector<Problem> split_padded(const Problem& problem) {
  const int64_t stride = problem.operands[0].view.strides[0];
  if ((stride > 0 && stride <= kNearStride) || wants_tiles(problem)) return {};
  std::vector<Problem> parts;
  Problem inside = problem;
  for (int d = problem.rank(); d-- > 0;) {
    const Dim dim = problem.dims[d];
    if (dim.role != Role::kPadded) continue;
    const int64_t start = std::clamp<int64_t>(dim.before, 0, dim.size);
    const int64_t stop = std::clamp(dim.before + dim.source_size, start, dim.size);
    if (start > 0) narrow(parts.emplace_back(inside), d, 0, start);
    if (stop < dim.size) narrow(parts.emplace_back(inside), d, stop, dim.size - stop);
    narrow(inside, d, start, stop - start);
    Operand& source = inside.operands[0];
    source.view.address += (start - dim.before) * source.view.strides[d] * size_of(source.dtype);
    inside.dims[d] = {stop - start};
  }
  inside.operands[0].layout = Layout::kStrided;
  // A border has an empty inside, so it is not split again.
  if (!is_worth_tiling(inside)) return {};
  const bool fills = problem.operands[0].border == Border::kConstant;
  // Around a small inside, filling everything first is cheaper than filling parts of sectors.
  if (fills && inside.elements() * 3 < problem.elements()) parts = {problem};
  for (Problem& border : parts) {
    if (!fills) break;
    border.operands[0].layout = Layout::kImmediate;
    for (Dim& dim : border.dims) dim = {dim.size};
  }
  parts.push_back(std::move(inside));
  return parts;
}

}  // namespace

std::vector<Problem> split(const Problem& problem) {
  switch (problem.operands[0].layout) {
    case Layout::kConcatenated: return split_concatenated(problem);
    case Layout::kPadded: return split_padded(problem);
    default: return {};
  }
}

}  // namespace singe
