// The transpose of a gather: it adds each term to the element of a table that its index picks.
//
// The dims along which the index varies number the rows of the terms and of the table, and the
// others number their columns. So only the indices are sorted, and whole rows are added.
#include "apply/shapes.h"
#include "backend/backend.h"
#include "plan/segment_sum.h"
#include "program/gathers.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

struct Scatter {
  explicit Scatter(Arguments arguments)
      : terms(arguments[0].toTensor()),
        index(arguments[1].toTensor()),
        wraps(arguments[4].toBool()) {
    for (const IValue& size : arguments[3].toListRef()) sizes.push_back(size.toSymInt());
    const int64_t from_end = -arguments[2].toInt();
    SINGE_REQUIRE_AS(BadIndex, from_end >= 1 && from_end <= std::ssize(sizes),
                     "expected a negative dim of the shape ", c10::SymIntArrayRef(sizes),
                     ", but got ", -from_end);
    require_rank_within_limit(sizes.size());
    dim = DimMask(1) << (from_end - 1);
  }

  const Tensor &terms, &index;
  bool wraps;
  Sizes sizes;  // of the table
  DimMask dim;
};

void check(const Scatter& s) {
  require_category("a gradient", dtype_of(s.terms.scalar_type()), kDifferentiable);
  require_index_dtype(dtype_of(s.index.scalar_type()));
  for (const SymInt& size : s.sizes)
    SINGE_REQUIRE(size.sym_ge(0), "expected sizes of at least 0, but got ", size);
  require_sizes(s.terms, gathered_sizes(s.sizes, s.index.sym_sizes(), s.dim), "terms");
}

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

void add_by_segments(Backend& backend, const Scatter& s, const MatrixOrder& matrix,
                     const Tensor& table) {
  const c10::Device device = table.device();
  const auto dense = [&](Sizes sizes, ScalarType dtype) {
    return allocate(dense_shape(std::move(sizes)), dtype, device);
  };
  Tensor terms = s.terms.permute(matrix.dims);
  if (!terms.is_contiguous()) {
    const Tensor source =
        std::exchange(terms, dense(Sizes(terms.sym_sizes()), table.scalar_type()));
    copy_into(terms, source);
  }
  const int64_t table_rows = matrix.table_rows.expect_int(), columns = matrix.columns.expect_int();
  const DType total = dtype_of(table.scalar_type());
  const DType key = table_rows > kLargestNarrowIndex ? DType::I64 : DType::I32;
  auto [keys, order] = at::sort(keys_of(s, matrix, key), true, 0, false);

  const auto view = [](const Tensor& t) { return t.defined() ? view_of(t, 0) : View(); };
  while (keys.defined()) {
    const int64_t rows = keys.numel(), chunks = divide_up(rows, kSegmentChunk);
    Tensor parts, part_keys;
    if (chunks > 1) {
      parts = dense({2 * chunks, columns}, scalar_type_of(computed(total)));
      part_keys = dense({2 * chunks}, keys.scalar_type());
    }
    backend.solve(SegmentSum{dtype_of(terms.scalar_type()), total, key, order.defined(), rows,
                             columns, table_rows, view(terms), view(keys), view(order), view(table),
                             view(parts), view(part_keys)},
                  device);
    terms = parts, keys = part_keys, order = Tensor();
  }
}

Tensor added_portably(const Scatter& s, const MatrixOrder& matrix, const Shape& shape) {
  const ScalarType sum = scalar_type_of(computed(dtype_of(s.terms.scalar_type())));
  const Tensor terms = s.terms.permute(matrix.dims).reshape_symint({-1, matrix.columns}).to(sum);
  return terms.new_zeros_symint({matrix.table_rows, matrix.columns})
      .index_add(0, keys_of(s, matrix, DType::I64), terms)
      .as_strided_symint(shape.sizes, shape.strides);
}

void gather_backward(Call& call) {
  const Scatter s(call.arguments);
  check(s);
  const TensorRefs sources = {&s.terms, &s.index};
  const c10::Device device = common_device(sources);
  const MatrixOrder matrix(s);
  const Shape shape = matrix.table_shape(s.sizes);
  const Tensor table = call.result(shape, s.terms.scalar_type(), device, {sources});
  const bool has_terms = !is_zero(s.terms.sym_numel());
  const auto solve = [&](Backend& backend) {
    table.zero_();
    if (has_terms) add_by_segments(backend, s, matrix, table);
  };
  solve_or_decompose(device, solve, [&] {
    table.copy_(has_terms ? added_portably(s, matrix, shape) : at::zeros_like(table));
  });
}

Tensor gather(const Tensor& table, const Tensor& index, DimMask dim, bool wraps) {
  static auto& programs = *new Memo<std::tuple<DType, DType, DimMask, bool>, const Program*>;
  const DType element = dtype_of(table.scalar_type()), position = dtype_of(index.scalar_type());
  const Program* program = programs.get(std::tuple(element, position, dim, wraps), [&] {
    Builder builder;
    const std::array inputs = {builder.input({element, Kind::tensor}),
                               builder.input({position, Kind::tensor})};
    builder.output(builder.apply(wraps ? Op::index : Op::gather, inputs, dim));
    return &builder.finish();
  });
  const IValue operands[] = {table, index};
  return call_program({program, {&operands[0], &operands[1]}})[0];
}

Derivative derive_gather_backward(Arguments arguments, const TensorFlags&) {
  const Scatter s(arguments);
  return {
      {false, true},
      [dim = s.dim, wraps = s.wraps](const Tensors& saved, const Tensors& gradients,
                                     const TensorFlags&) -> Tensors {
        return {gather(gradients[0], saved[1], dim, wraps)};
      },
      [options = arguments.slice(2).vec()](const Tensors& inputs, const Tensors& tangents) {
        torch::jit::Stack stack = options;
        stack.insert(stack.begin(), {tangents[0], inputs[1]});
        return call_op("_gather_backward", std::move(stack));
      },
  };
}

}  // namespace

void define_gather_backward(Registry& registry) {
  registry.define({"_gather_backward", "",
                   "Tensor terms, Tensor index, int dim, SymInt[] sizes, bool wraps", "Tensor",
                   gather_backward, derive_gather_backward});
}

}  // namespace singe
