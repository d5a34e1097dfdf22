#include "apply/shapes.h"

#include <bit>

#include "program/builder.h"

namespace singe {
namespace {

bool has_dim(DimMask dims, int dim, int rank) {
  return rank - dim <= 64 && dims >> (rank - 1 - dim) & 1;
}

Sizes broadcast(const Application& application, const Shapes& known, const Dependencies& direct) {
  if (direct.like_argument_of >= 0) return known.reductions[direct.like_argument_of];
  const Program& program = *application.program;
  Sizes sizes;
  for (const int input : direct.inputs) {
    const IValue& operand = *application.operands[input];
    if (operand.isTensor()) broadcast_with(sizes, operand.toTensor().sym_sizes());
    if (program.inputs[input].kind == Kind::iota)
      broadcast_with(sizes, input_sizes(application, input));
  }
  for (const int index : direct.gathers) {
    const ProgramGather& gather = program.gathers[index];
    broadcast_with(sizes, gathered_sizes(input_sizes(application, gather.table),
                                         input_sizes(application, gather.index), gather.dim));
  }
  for (const int index : direct.reductions) {
    const DimMask dims = program.node_of(program.reductions[index]).payload;
    broadcast_with(sizes, reduced(known.reductions[index], dims));
  }
  return sizes;
}

bool has_identity(const Application& application, const Node& node) {
  if (node.op == Op::norm) return application.order_of(node) > 0;
  return node.op != Op::amax && node.op != Op::amin &&
         traits(node.op).typing != Typing::kArgReduction;
}

}  // namespace

Shapes::Shapes(const Application& application) {
  for (const ProgramReduction& reduction : application.program->reductions)
    reductions.push_back(broadcast(application, *this, reduction.direct));
  for (const ProgramOutput& output : application.program->outputs)
    outputs.push_back(broadcast(application, *this, output.direct));
}

Sizes input_sizes(const Application& application, int input) {
  const IValue& operand = *application.operands[input];
  if (operand.isTensor()) return Sizes(operand.toTensor().sym_sizes());
  Sizes sizes(std::bit_width(application.program->inputs[input].dim), 1);
  if (sizes.empty()) return sizes;
  sizes[0] = operand.toSymInt();
  SINGE_REQUIRE(sizes[0].sym_ge(0), "expected a length of at least 0 for input ", input,
                " of the program, but got ", sizes[0]);
  return sizes;
}

SymInt size_along(c10::SymIntArrayRef sizes, DimMask dim) {
  const size_t from_end = std::bit_width(dim);
  return from_end <= sizes.size() ? sizes[sizes.size() - from_end] : 1;
}

DimMask varying_dims(c10::SymIntArrayRef sizes) {
  require_rank_within_limit(sizes.size());
  DimMask dims = 0;
  for (const SymInt& size : sizes) dims = dims << 1 | !is_one(size);
  return dims;
}

Sizes reduced(Sizes sizes, DimMask dims) {
  for (int dim = 0, rank = sizes.size(); dim < rank; ++dim) {
    if (has_dim(dims, dim, rank)) sizes[dim] = 1;
  }
  return sizes;
}

Sizes gathered_sizes(c10::SymIntArrayRef table, c10::SymIntArrayRef index, DimMask dim) {
  Sizes sizes = reduced(Sizes(table), dim);
  broadcast_with(sizes, index);
  SINGE_REQUIRE_AS(BadIndex,
                   !is_zero(size_along(table, dim)) || std::ranges::any_of(sizes, is_zero),
                   "expected elements along the dim of a gather, but got a table of shape ", table);
  return sizes;
}

Sizes squeezed(const Sizes& sizes, DimMask dims) {
  Sizes kept;
  for (int dim = 0, rank = sizes.size(); dim < rank; ++dim) {
    if (!has_dim(dims, dim, rank)) {
      kept.push_back(sizes[dim]);
    } else {
      SINGE_REQUIRE(must_equal(sizes[dim], 1), "expected size 1 in dim ", dim - rank,
                    " of an output that squeezes it, but got shape ", c10::SymIntArrayRef(sizes));
    }
  }
  return kept;
}

void require_elements(c10::SymIntArrayRef sizes, DimMask dims, bool names_dims) {
  for (int dim = 0, rank = sizes.size(); dim < rank; ++dim) {
    if (!has_dim(dims, dim, rank) || !is_zero(sizes[dim])) continue;
    const std::string why = c10::str("expected the reduced dim ", dim, " to have elements, since ",
                                     "this reduction has no identity, but got shape ", sizes);
    names_dims ? refuse<BadIndex>(why) : refuse<Refusal>(why);
  }
}

void check_reductions(const Application& application, const Shapes& shapes) {
  const Program& program = *application.program;
  if (program.reductions.empty()) return;
  const auto check_use = [&](const Dependencies& direct, const Sizes& user) {
    for (const int index : direct.reductions) {
      const Node& node = program.node_of(program.reductions[index]);
      if (has_identity(application, node)) continue;
      // An empty row may go without a maximum, if only its own elements would read that.
      DimMask dims = node.payload;
      for (int dim = 0, rank = user.size(); dim < rank; ++dim) {
        if (has_dim(dims, dim, rank) && is_zero(user[dim])) dims ^= DimMask(1) << (rank - 1 - dim);
      }
      const Sizes& sizes = shapes.reductions[index];
      const bool is_whole = (last_dims(sizes.size()) & ~node.payload) == 0;
      require_elements(sizes, dims, !is_whole || traits(node.op).typing == Typing::kArgReduction);
    }
  };
  for (size_t index = 0; index < program.reductions.size(); ++index) {
    const Node& node = program.node_of(program.reductions[index]);
    require_rank_within_limit(shapes.reductions[index].size());
    require_countable(shapes.reductions[index]);
    if (node.op == Op::norm) require_general_order(application.order_of(node));
    check_use(program.reductions[index].direct, shapes.reductions[index]);
  }
  for (size_t index = 0; index < program.outputs.size(); ++index)
    check_use(program.outputs[index].direct, shapes.outputs[index]);
}

}  // namespace singe
