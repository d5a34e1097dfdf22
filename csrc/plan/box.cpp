#include "plan/box.h"

#include <limits>

#include "plan/launch.h"

namespace singe {
namespace {

// Pieces this long stream at full speed wherever they lie. Pieces of whole lines waste nothing at
// their ends, and may be shorter.
constexpr int kLongPiece = 512;
constexpr int kLongRow = 4096;

// The leading dims of an operand that together make one contiguous run of memory.
Order dense_dims(const Problem& problem, const Operand& operand) {
  const int size = size_of(operand.dtype);
  Order dense;
  int64_t span = size;
  for (const int dim : memory_order(problem, operand)) {
    const int64_t stride = operand.view.strides[dim] * size;
    if (stride > span + kGranule) break;
    span += (problem.dims[dim].size - 1) * stride;
    dense.push_back(dim);
  }
  return dense;
}

struct Claim {
  Order dims;
  int element_bytes;
};

// The dim that lengthens the shortest run of any claim, or else the first that can grow at all.
int dim_to_grow(const Problem& problem, std::span<const Claim> claims, const Dims& box) {
  int best = 0;
  while (best < problem.rank() && box[best] == problem.dims[best].size) ++best;
  int64_t shortest = std::numeric_limits<int64_t>::max();
  for (const Claim& claim : claims) {
    // The output's runs get twice as long. Permutations of small odd dims gained up to 0.27 of
    // memory speed by that on an H100, and lost up to 0.10.
    int64_t bytes = claim.element_bytes * (&claim == &claims[0] ? 1 : 2);
    for (const int dim : claim.dims) {
      bytes *= box[dim];
      if (box[dim] == problem.dims[dim].size) continue;
      if (bytes < shortest) shortest = bytes, best = dim;
      break;
    }
  }
  return best;
}

}  // namespace

Order memory_order(const Problem& problem, const Operand& operand) {
  const Dims& strides = operand.view.strides;
  Order order;
  for (const int dim : order_by(problem.rank(), [&](int d) { return strides[d]; })) {
    if (strides[dim] != 0) order.push_back(dim);
  }
  return order;
}

bool is_read_in_short_pieces(const Problem& problem, const Operand& input) {
  if (input.layout != Layout::kStrided) return false;
  const Order dense = dense_dims(problem, input);
  int64_t piece = size_of(input.dtype);
  for (int dim = 0, followed = 0; dim < problem.rank() && followed < dense.size(); ++dim) {
    if (input.view.strides[dim] != 0 && dense[followed++] != dim) {
      return piece < kLongPiece && (piece % kLineBytes != 0 || input.view.address % kSector != 0);
    }
    piece *= problem.dims[dim].size;
  }
  return false;
}

bool reads_ahead(const Problem& problem, const Operand& input) {
  // Only the next tiles along the fastest dim come soon enough for L2 to keep the bytes.
  const Order dense = dense_dims(problem, input);
  const int64_t row_bytes = dense.empty() ? 0 : problem.dims[dense[0]].size * size_of(input.dtype);
  return row_bytes >= kLongRow;
}

Dims choose_box(const Problem& problem, int64_t volume) {
  const Operand& anchor = problem.outputs()[0];
  std::vector<Claim> claims = {{dense_dims(problem, anchor), size_of(anchor.dtype)}};
  for (const Operand& input : problem.inputs()) {
    const bool large = !is_left_to_caches(problem, input);
    if (input.layout == Layout::kStrided && (large || is_read_in_short_pieces(problem, input))) {
      claims.push_back({dense_dims(problem, input), size_of(input.dtype)});
    }
  }

  Dims box(problem.rank(), 1);
  for (int64_t held = 1; held * 3 <= volume * 2;) {
    const int dim = dim_to_grow(problem, claims, box);
    if (dim == problem.rank()) break;
    // Taking a dim whole spares a sliver of a tile, and lets the run go on into the next dim.
    const int64_t size = problem.dims[dim].size, others = held / box[dim];
    const bool whole =
        size <= 2 * box[dim] || (size <= 3 * box[dim] && others * size <= volume * 3 / 2);
    box[dim] = whole ? size : 2 * box[dim];
    held = others * box[dim];
  }

  // Tiles of equal size, in whole sectors.
  const int64_t sector = std::max(kSector / size_of(anchor.dtype), 1);
  for (int dim = 0; dim < problem.rank(); ++dim) {
    const int64_t size = problem.dims[dim].size, tiles = divide_up(size, box[dim]);
    if (tiles > 1) box[dim] = round_up(divide_up(size, tiles), std::min(sector, box[dim]));
  }
  return box;
}

}  // namespace singe
