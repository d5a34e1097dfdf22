#include "program/gathers.h"

#include <algorithm>

#include "program/algebra.h"
#include "support/memo.h"
#include "support/refusal.h"

namespace singe {

using namespace algebra;

Value Builder::gather(Op op, Value table, Value index, DimMask dim) {
  const auto is_tensor_line = [&](Value value) {
    const Node& node = program_.nodes[value.node];
    return node.op == Op::input && program_.inputs[node.payload].kind == Kind::tensor;
  };
  if (!is_tensor_line(table) || !is_tensor_line(index))
    throw Refusal("expected `tensor` lines for the table and the index of a gather");
  require_index_dtype(index.dtype);
  return {this, emit({op, table.dtype, {table.node, index.node}, dim}), table.dtype, Kind::tensor};
}

void require_index_dtype(DType dtype) {
  if (dtype == DType::I32 || dtype == DType::I64) return;
  throw Refusal("expected an index of int64 or int32, but got " + std::string(traits(dtype).name));
}

Value position_of(Value index, Value length, bool wraps) {
  const Value wide = index.builder->cast(index, DType::I64);
  return wraps ? where(apply(Op::lt, wide, index.builder->integer(0)), wide + length, wide) : wide;
}

const Subprogram& with_gathers_as_inputs(const Program& program) {
  static auto& memo = *new Memo<const Program*, Subprogram>;
  return memo.get(&program, [&] {
    Program loose = program;
    for (const ProgramGather& gather : program.gathers) {
      const DType dtype = program.inputs[gather.table].dtype;
      loose.nodes[gather.node] = {Op::input, dtype, {}, loose.inputs.size()};
      loose.inputs.push_back({dtype, Kind::tensor});
    }
    const auto [compact, sources] = without_unused_inputs(loose);
    const size_t plain = sources.size() - program.gathers.size();

    Program launched = *compact;
    launched.inputs.resize(plain);
    for (const ProgramGather& gather : program.gathers)
      launched.inputs.insert(launched.inputs.end(),
                             {program.inputs[gather.table], program.inputs[gather.index]});
    for (Node& node : launched.nodes) {
      if (node.op == Op::input && node.payload > plain) node.payload += node.payload - plain;
    }
    return Subprogram{&intern(std::move(launched)), {sources.begin(), sources.begin() + plain}};
  });
}

const Program& row_numbering(DType index, DType number, DimMask dims, DimMask dim, bool wraps) {
  static auto& memo = *new Memo<std::tuple<DType, DType, DimMask, DimMask, bool>, const Program*>;
  return *memo.get(std::tuple(index, number, dims, dim, wraps), [&] {
    Builder builder;
    const Value indices = builder.input({index, Kind::tensor});
    Value row = builder.integer(0), stride = builder.integer(1), is_inside = builder.boolean(true);
    for (DimMask rest = dims; rest; rest &= rest - 1) {
      const DimMask own = rest & -rest;
      const Value length = builder.input({DType::I64, Kind::number});
      const Value position = own == dim ? position_of(indices, length, wraps)
                                        : builder.input({DType::I64, Kind::iota, own});
      if (own == dim) is_inside = apply(Op::ge, position, builder.integer(0)) & (position < length);
      row = row + position * stride;
      stride = stride * length;
    }
    builder.output(builder.cast(where(is_inside, row, builder.integer(-1)), number));
    return &builder.finish();
  });
}

const Program& weighted_term(DType term, DType weight, DType total) {
  static auto& memo = *new Memo<std::tuple<DType, DType, DType>, const Program*>;
  return *memo.get(std::tuple(term, weight, total), [&] {
    Builder builder;
    const DType wide = computed(total);
    const Value a = builder.input({term, Kind::tensor}), b = builder.input({weight, Kind::tensor});
    const Value product = builder.cast(a, wide) * builder.cast(b, wide);
    builder.output(builder.cast(builder.cast(product, total), wide));
    return &builder.finish();
  });
}

}  // namespace singe
