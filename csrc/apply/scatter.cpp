// The dims along which the index varies number the rows of the terms and of the table, and the
// others number their columns. So only the indices are sorted, and whole rows are added.
#include "apply/scatter.h"

#include "backend/backend.h"
#include "plan/segment_sum.h"
#include "program/gathers.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// The dims of the terms, with those of rows before those of columns.
struct MatrixOrder {
  explicit MatrixOrder(const Scatter& s) : row_dims(varying_dims(s.index.sym_sizes()) | s.dim) {
    const int rank = s.terms.dim();
    for (const bool of_rows : {true, false}) {
      for (int dim = 0; dim < rank; ++dim) {
        const DimMask own = DimMask(1) << (rank - 1 - dim);
        if (bool(row_dims & own) != of_rows) continue;
        dims.push_back(dim);
        table_sizes.push_back(size_along(s.sizes, own));
        (of_rows ? table_rows : columns) *= table_sizes.back();
        row_rank += of_rows;
      }
    }
  }

  // The table's shape, with the strides of a dense matrix.
  Shape table_shape(const Sizes& sizes) const {
    const Sizes dense = dense_shape(table_sizes).strides;
    Sizes strides(dims.size());
    for (size_t place = 0; place < dims.size(); ++place) strides[dims[place]] = dense[place];
    return {sizes, Sizes(strides.end() - sizes.size(), strides.end())};
  }

  DimMask row_dims;
  int row_rank = 0;
  std::vector<int64_t> dims;
  Sizes table_sizes;
  SymInt table_rows = 1, columns = 1;
};

// For each row of the terms, the row of the table that it goes to.
Tensor keys_of(const Scatter& s, const MatrixOrder& matrix, DType dtype) {
  const IValue index = s.index;
  Application numbering = {
      &row_numbering(dtype_of(s.index.scalar_type()), dtype, matrix.row_dims, s.dim, s.wraps),
      {&index},
      Strides::kContiguous};
  for (DimMask rest = matrix.row_dims; rest; rest &= rest - 1) {
    const DimMask own = rest & -rest;
    for (int uses = own == s.dim ? 1 : 2; uses > 0; --uses)
      numbering.add_number(size_along(s.sizes, own));
  }
  Call call({}, {}, false);
  run(call, numbering);
  return call.results[0].view(-1);
}

// A radix sort takes a pass for each byte.
DType narrowest_key(int64_t table_rows) {
  if (table_rows - 1 <= std::numeric_limits<int16_t>::max()) return DType::I16;
  return table_rows > kLargestNarrowIndex ? DType::I64 : DType::I32;
}

Tensor made_dense(const Tensor& source) {
  if (source.is_contiguous()) return source;
  const Tensor copy =
      allocate(dense_shape(Sizes(source.sym_sizes())), source.scalar_type(), source.device());
  copy_into(copy, source);
  return copy;
}

// The terms as a dense matrix, and how many times in turn each of its rows stands among them.
std::pair<Tensor, int64_t> distinct_rows(const Scatter& s, const MatrixOrder& matrix) {
  Tensor terms = s.terms.permute(matrix.dims);
  int64_t repeats = 1;
  for (int dim = matrix.row_rank; dim-- > 0 && (terms.size(dim) == 1 || !terms.stride(dim));) {
    repeats *= terms.size(dim);
    terms = terms.narrow(dim, 0, 1);
  }
  return {made_dense(terms), repeats};
}

// One for each row of the terms.
Tensor row_weights(const Scatter& s, const MatrixOrder& matrix) {
  Tensor weights = s.weights.expand(s.terms.sizes()).permute(matrix.dims);
  while (weights.dim() > matrix.row_rank) weights = weights.select(-1, 0);
  return made_dense(weights);
}

void add_by_segments(Backend& backend, const Scatter& s, const MatrixOrder& matrix,
                     const Tensor& table) {
  const c10::Device device = table.device();
  const auto dense = [&](Sizes sizes, ScalarType dtype) {
    return allocate(dense_shape(std::move(sizes)), dtype, device);
  };
  const int64_t table_rows = matrix.table_rows.expect_int(), columns = matrix.columns.expect_int();
  const DType total = dtype_of(table.scalar_type()), key = narrowest_key(table_rows);
  auto [keys, order] = at::sort(keys_of(s, matrix, key), true, 0, false);
  auto [terms, repeats] = distinct_rows(s, matrix);
  Tensor weights = s.weights.defined() ? row_weights(s, matrix) : Tensor();
  bool zeroes_gaps = gains_by_zeroing_gaps(keys.numel(), table_rows, columns * size_of(total));
  if (!zeroes_gaps) table.zero_();

  const auto view = [](const Tensor& t) { return t.defined() ? view_of(t, 0) : View(); };
  while (keys.defined()) {
    const int64_t rows = keys.numel(), chunks = divide_up(rows, kSegmentChunk);
    Tensor parts, part_keys;
    if (chunks > 1) {
      parts = dense({2 * chunks, columns}, scalar_type_of(computed(total)));
      part_keys = dense({2 * chunks}, keys.scalar_type());
    }
    const DType term = dtype_of(terms.scalar_type());
    const DType weight = weights.defined() ? dtype_of(weights.scalar_type()) : term;
    backend.solve(
        SegmentSum{term, weight, total, key, order.defined(), weights.defined(), zeroes_gaps, rows,
                   columns, table_rows, repeats, view(terms), view(weights), view(keys),
                   view(order), view(table), view(parts), view(part_keys)},
        device);
    terms = parts, keys = part_keys, order = weights = Tensor(), repeats = 1, zeroes_gaps = false;
  }
}

Tensor added_portably(const Scatter& s, const MatrixOrder& matrix) {
  const Shape shape = matrix.table_shape(s.sizes);
  const ScalarType sum = scalar_type_of(computed(dtype_of(s.terms.scalar_type())));
  const Tensor terms = s.terms.permute(matrix.dims).reshape_symint({-1, matrix.columns}).to(sum);
  return terms.new_zeros_symint({matrix.table_rows, matrix.columns})
      .index_add(0, keys_of(s, matrix, DType::I64), terms)
      .as_strided_symint(shape.sizes, shape.strides);
}

}  // namespace

Shape table_shape(const Scatter& s) { return MatrixOrder(s).table_shape(s.sizes); }

void scatter_into(const Tensor& table, const Scatter& s) {
  const MatrixOrder matrix(s);
  const bool has_terms = !is_zero(s.terms.sym_numel());
  const auto solve = [&](Backend& backend) {
    if (has_terms) return add_by_segments(backend, s, matrix, table);
    table.zero_();
  };
  solve_or_decompose(table.device(), solve, [&] {
    table.copy_(has_terms ? added_portably(s, matrix) : at::zeros_like(table));
  });
}

}  // namespace singe
