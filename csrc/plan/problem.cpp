#include "plan/problem.h"

#include <utility>

namespace singe {
namespace {

template <class T>
void permute(PerDim<T>& values, const Order& order) {
  const PerDim<T> before = values;
  values.shrink(order.size());
  for (int dim = 0; dim < order.size(); ++dim) values[dim] = before[order[dim]];
}

template <class Visit>
void for_each_view(Problem& problem, Visit visit) {
  for (Operand& operand : problem.operands) {
    for (View& view : operand.views()) visit(operand, view);
  }
}

// A piece one element thick has no stride along the concatenated dim.
bool ignores(const Dim& dim, const Operand& operand, const View& view) {
  return dim.role == Role::kConcatenated && operand.layout == Layout::kConcatenated &&
         view.extent == 1;
}

// A concatenated or padded dim can absorb faster dims, but nothing can absorb it.
bool can_merge(const Problem& problem, int inner, int outer) {
  const Dim &fast = problem.dims[inner], &slow = problem.dims[outer];
  const Role needed =
      slow.role == Role::kReduced || slow.role == Role::kRow ? slow.role : Role::kPlain;
  if (fast.role != needed || slow.position != fast.position * fast.size) return false;
  for (const Operand& operand : problem.operands) {
    if (slow.role == Role::kPadded && operand.border != Border::kConstant) return false;
    for (const View& view : operand.views()) {
      const bool continues = view.strides[outer] == view.strides[inner] * fast.size;
      if (!continues && !ignores(slow, operand, view)) return false;
    }
  }
  return true;
}

void merge(Problem& problem, int inner, int outer) {
  Dim& fast = problem.dims[inner];
  const Dim& slow = problem.dims[outer];
  if (slow.role == Role::kConcatenated) {
    for_each_view(problem, [&](Operand&, View& view) { view.extent *= fast.size; });
  }
  fast = {slow.size * fast.size, slow.role, slow.before * fast.size, slow.source_size * fast.size,
          fast.position};
}

// An index may vary over a table that does not, and must be checked all the same.
void add_index_strides(View& table, const View& index, int sign) {
  for (int dim = 0; dim < table.strides.size(); ++dim)
    table.strides[dim] += sign * index.strides[dim] * std::max<int64_t>(table.indexed_stride, 1);
}

}  // namespace

void add_gathered(Problem& problem, Operand table, Operand index, int dim, int64_t length,
                  bool wraps) {
  table.layout = Layout::kGathered;
  table.border = wraps ? Border::kCircular : Border::kConstant;
  table.view.extent = length;
  if (dim < problem.rank()) table.view.indexed_stride = std::exchange(table.view.strides[dim], 0);
  add_index_strides(table.view, index.view, 1);
  index.layout = Layout::kPositions;
  problem.operands.push_back(std::move(table));
  problem.operands.push_back(std::move(index));
}

Operand table_of(const Operand& gathered) {
  Operand table(gathered.dtype);
  table.view = gathered.view;
  add_index_strides(table.view, index_of(gathered).view, -1);
  return table;
}

int64_t Problem::elements() const {
  int64_t count = 1;
  for (const Dim& dim : dims) count *= dim.size;
  return count;
}

int Problem::dim_with(Role role) const {
  const auto found = std::ranges::find(dims, role, &Dim::role);
  return found == dims.end() ? -1 : found - dims.begin();
}

int64_t Problem::row_length() const {
  int64_t length = 1;
  for (const Dim& dim : dims) length *= dim.role == Role::kRow ? dim.size : 1;
  return length;
}

void reorder(Problem& problem, const Order& order) {
  permute(problem.dims, order);
  for_each_view(problem, [&](Operand&, View& view) { permute(view.strides, order); });
}

void simplify(Problem& problem, const View& leader) {
  // As unsigned, a stride of 0 minus 1 sorts last.
  const auto pace = [&](int dim) { return uint64_t(leader.strides[dim] - 1); };
  Order kept;
  for (const int dim : order_by(problem.rank(), pace)) {
    const Role role = problem.dims[dim].role;
    if (problem.dims[dim].size == 1 && (role == Role::kPlain || role == Role::kReduced)) continue;
    if (!kept.empty() && can_merge(problem, kept.back(), dim)) {
      merge(problem, kept.back(), dim);
    } else {
      kept.push_back(dim);
    }
  }
  reorder(problem, kept);
  if (kept.empty()) problem.dims.push_back({1});
  for_each_view(problem, [&](Operand& operand, View& view) {
    if (kept.empty()) view.strides.push_back(1);
    if (ignores(problem.dims[0], operand, view)) view.strides[0] = 1;
  });
}

void narrow(Problem& problem, int dim, int64_t start, int64_t size) {
  Dim& narrowed = problem.dims[dim];
  narrowed.size = size;
  if (narrowed.role == Role::kPadded) narrowed.before -= start;
  for_each_view(problem, [&](Operand& operand, View& view) {
    if (narrowed.role == Role::kPadded && operand.layout == Layout::kPadded) return;
    view.address += start * view.strides[dim] * size_of(operand.dtype);
  });
}

int64_t footprint(const Problem& problem, const Operand& operand) {
  if (!operand.moves_packs()) return 0;
  int64_t bytes = size_of(operand.dtype);
  for (int dim = 0; dim < problem.rank(); ++dim) {
    if (operand.views()[0].strides[dim] != 0) bytes *= problem.dims[dim].size;
  }
  return bytes;
}

bool is_left_to_caches(const Problem& problem, const Operand& operand) {
  constexpr int kLeastRepeats = 8;
  return footprint(problem, operand) * kLeastRepeats <= problem.elements() * size_of(operand.dtype);
}

bool only_strided(const Problem& problem) {
  return std::ranges::all_of(problem.operands, [](const Operand& operand) {
    return operand.layout == Layout::kStrided || operand.layout == Layout::kImmediate;
  });
}

int largest_element(std::span<const Operand> operands) {
  int largest = 1;
  for (const Operand& operand : operands) {
    if (operand.moves_packs()) largest = std::max(largest, size_of(operand.dtype));
  }
  return largest;
}

bool needs_wide_index(const Problem& problem) {
  if (problem.elements() > kLargestNarrowIndex) return true;
  for (const Dim& dim : problem.dims) {
    if (std::abs(dim.before) + dim.size > kLargestNarrowIndex) return true;
  }
  const auto reaches_far = [&](const View& view) {
    int64_t reach = view.extent * view.indexed_stride;
    for (int d = 0; d < problem.rank(); ++d) {
      const Dim& dim = problem.dims[d];
      reach += (std::max(dim.size, dim.source_size) - 1) * view.strides[d];
    }
    return std::max(reach, view.extent) > kLargestNarrowIndex;
  };
  return std::ranges::any_of(problem.operands, [&](const Operand& operand) {
    return operand.layout == Layout::kGathered ? reaches_far(table_of(operand).view)
                                               : std::ranges::any_of(operand.views(), reaches_far);
  });
}

}  // namespace singe
