// What a call asks of the GPU: run a program over a box of elements, given where each operand
// keeps them.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "plan/per_dim.h"
#include "program/rewrites.h"

namespace singe {

enum class Role : uint8_t { kPlain, kConcatenated, kPadded, kReduced, kRow };

struct Dim {
  int64_t size;
  Role role = Role::kPlain;
  int64_t before = 0;       // padded: the width of the first border, negative if it crops
  int64_t source_size = 0;  // padded: the input's size
  int64_t position = 0;     // reduced: its stride in the position that an arg-reduction reports
};

// Memory, with a stride in elements for each dim of the problem.
struct View {
  uintptr_t address = 0;
  uintptr_t end = 0;   // of the storage
  int64_t extent = 0;  // of a piece along the concatenated dim, or of an indexed dim
  int64_t indexed_stride = 0;
  int slot = 0;  // of `address` and `end`, among the bindings
  Dims strides;
};

// Each has a struct of the same name in kernels/, but `kPositions`, which only other operands read:
// it follows a gathered input, or is the last input of a problem with indexed outputs. A `kSummed`
// output is `extent` dense rows: several tensors of its strides, which add up to a sum over rows.
enum class Layout : uint8_t {
  kStrided,
  kGathered,
  kConcatenated,
  kPadded,
  kPadGradient,
  kIndexed,
  kImmediate,
  kIota,
  kPositions,
  kSummed
};
enum class Border : uint8_t { kConstant, kReflect, kReplicate, kCircular };

struct Operand {
  explicit Operand(DType dtype, Layout layout = Layout::kStrided) : dtype(dtype), layout(layout) {}

  DType dtype;
  Layout layout;
  Border border = Border::kConstant;    // if gathered, a circular one wraps negative indices
  std::array<std::byte, 16> bits = {};  // an immediate or a constant border, repeated to fill this
  int slot = 0;                         // of `bits`, among the bindings
  View view;
  std::vector<View> pieces;  // in place of `view`, if concatenated

  bool moves_packs() const { return layout < Layout::kImmediate; }
  // Whether its strides tell the order in which it lies in memory.
  bool has_order() const { return layout <= Layout::kGathered; }

  std::span<View> views() {
    if (layout == Layout::kConcatenated) return pieces;
    return {&view, layout == Layout::kImmediate ? 0u : 1u};
  }
  std::span<const View> views() const { return const_cast<Operand*>(this)->views(); }
};

// The most reductions along a row that the row strategy takes in one program.
inline constexpr size_t kMostRowReductions = 64;

// The longest row whose column sums that strategy can hold as well.
inline constexpr int64_t kLongestSummedRow = 8192;

// Dims are listed fastest first, and none is empty, except that a reduced one may be.
struct Problem {
  const Program* program;
  PerDim<Dim> dims;
  std::vector<Operand> operands;  // the program's inputs, then its outputs
  double order = 0;               // of a norm

  int rank() const { return dims.size(); }
  int64_t elements() const;
  int dim_with(Role role) const;  // the first, or -1
  int64_t row_length() const;

  std::span<const Operand> inputs() const {
    return std::span(operands).first(program->inputs.size());
  }
  std::span<const Operand> outputs() const {
    return std::span(operands).subspan(program->inputs.size());
  }
};

// Adds the input that picks by `index` along `dim` of `table`, where that has `length` elements.
// Its strides are those that it would have if each index were its own offset. So they show where
// it stands still and where it runs through memory, as any other operand's do.
void add_gathered(Problem& problem, Operand table, Operand index, int dim, int64_t length,
                  bool wraps);

// Of a gathered input, as it lies among a problem's operands: its index, and its table at index 0.
inline const Operand& index_of(const Operand& gathered) { return (&gathered)[1]; }
Operand table_of(const Operand& gathered);

// Keeps the dims of `order`, in that order.
void reorder(Problem& problem, const Order& order);

// Sorts the dims by the strides of `leader`, drops those of size 1 and merges neighbours that every
// operand walks as one. At least one dim remains.
void simplify(Problem& problem, const View& leader);

// Restricts a problem to `size` steps of `dim` from `start`. Not for a concatenated dim.
void narrow(Problem& problem, int dim, int64_t start, int64_t size);

// The bytes of the distinct elements of a strided operand.
int64_t footprint(const Problem& problem, const Operand& operand);

// Whether a strided operand is repeated so often that the caches serve it, however it is read.
bool is_left_to_caches(const Problem& problem, const Operand& operand);

// Whether every operand is an ordinary tensor or a number.
bool only_strided(const Problem& problem);

int largest_element(std::span<const Operand> operands);

// For 32-bit indices. The margin lets a last block count past the end.
inline constexpr int64_t kLargestNarrowIndex = (int64_t(1) << 31) - 1 - (1 << 24);

// Whether an index or an offset may reach 2^31.
bool needs_wide_index(const Problem& problem);

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace singe
