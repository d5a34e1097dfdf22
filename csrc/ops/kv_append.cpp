#include "backend/backend.h"
#include "dispatch/definition.h"
#include "program/builder.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

struct Write {
  const Tensor &cache, &entries;
};

// Converts or copies each of some inputs to its output. A last input may hold positions.
const Program& writing_program(c10::ArrayRef<Write> writes, const IValue& where) {
  using Signature = std::array<ScalarType, 5>;
  static auto& programs = *new Memo<std::pair<Signature, size_t>, const Program*>;
  const Signature types = {
      writes[0].entries.scalar_type(), writes[0].cache.scalar_type(),
      writes.back().entries.scalar_type(), writes.back().cache.scalar_type(),
      where.isTensor() ? where.toTensor().scalar_type() : ScalarType::Undefined};
  return *programs.get(std::pair(types, writes.size()), [&] {
    Builder builder;
    for (const auto& [cache, entries] : writes) {
      const Program& copy = copy_program(entries.scalar_type(), cache.scalar_type());
      builder.output(builder.cast(builder.input(copy.inputs[0]), copy.outputs[0].dtype));
    }
    if (where.isTensor()) builder.input({dtype_of(types[4]), Kind::tensor});
    return &builder.finish();
  });
}

// For writes of one shape.
Problem describe(c10::ArrayRef<Write> writes, const IValue& where) {
  constexpr int kTokens = 1;  // among the dims of the problem, which are the last first
  const Program& program = writing_program(writes, where);
  Problem problem = problem_over(program, writes[0].entries.sizes());
  for (size_t w = 0; w < writes.size(); ++w) {
    problem.operands.push_back(operand_of(writes[w].entries, program.inputs[w].dtype, 4));
  }
  if (where.isTensor()) {
    Operand& positions =
        problem.operands.emplace_back(operand_of(where.toTensor(), program.inputs.back().dtype, 4));
    positions.layout = Layout::kPositions;
    Dims& strides = positions.view.strides;
    strides[3] = strides[1], strides[1] = strides[0], strides[0] = 0;
  }
  for (size_t w = 0; w < writes.size(); ++w) {
    Operand& cache =
        problem.operands.emplace_back(operand_of(writes[w].cache, program.outputs[w].dtype, 4));
    if (where.isTensor()) {
      cache.layout = Layout::kIndexed;
      cache.view.extent = writes[w].cache.size(2);
      cache.view.indexed_stride = std::exchange(cache.view.strides[kTokens], 0);
    } else {
      cache.view.address += where.toInt() * cache.view.strides[kTokens] * size_of(cache.dtype);
    }
  }
  return problem;
}

void require_inside(const Tensor& positions, const SymInt& capacity) {
  const int64_t last = positions.max().item<int64_t>();
  SINGE_REQUIRE_AS(BadIndex, capacity.sym_gt(last), "expected positions below the cache's length ",
                   capacity, ", but got ", last);
}

// A negative position writes to a spare token, which is then dropped.
void write_portably(const Write& write, const IValue& where) {
  const auto& [cache, entries] = write;
  if (!where.isTensor())
    return void(cache.narrow_symint(2, where.toSymInt(), entries.sym_size(2)).copy_(entries));
  const SymInt capacity = cache.sym_size(2);
  const Tensor positions = where.toTensor().to(at::kLong);
  const Tensor places = at::where(positions.ge(0), positions, capacity);
  const Tensor tokens = at::arange(entries.sym_size(2), positions.options()).expand_as(places);
  Sizes sizes(places.sym_sizes());
  sizes.back() = capacity + 1;
  const Tensor source =
      places.new_full_symint(sizes, -1).scatter(-1, places, tokens).slice_symint(-1, 0, capacity);
  const Tensor column = source.unsqueeze(-2).unsqueeze(-1).expand_as(cache);
  const ScalarType bits = gatherable_as(cache.scalar_type());
  const Tensor gathered =
      viewed_as(entries.to(cache.scalar_type()), bits).gather(2, column.clamp_min(0));
  cache.copy_(
      viewed_as(at::where(column.ge(0), gathered, viewed_as(cache, bits)), cache.scalar_type()));
}

void check(const Write& write, const IValue& where, const char* name) {
  const auto& [cache, entries] = write;
  SINGE_REQUIRE(cache.dim() == 4 && entries.dim() == 4, "expected ", name,
                " and its cache of shape ", "[batch, heads, length, head size], but got ",
                entries.sym_sizes(), " and ", cache.sym_sizes());
  const SymInt length = entries.sym_size(2);
  require_sizes(entries, {cache.sym_size(0), cache.sym_size(1), length, cache.sym_size(3)}, name);
  if (where.isTensor()) {
    const Tensor& positions = where.toTensor();
    SINGE_REQUIRE(positions.scalar_type() == at::kLong || positions.scalar_type() == at::kInt,
                  "expected positions of int64 or int32, but got ",
                  name_of(positions.scalar_type()));
    const bool per_sequence = positions.dim() == 2;
    const Sizes sizes = {per_sequence && is_one(positions.sym_size(0)) ? 1 : cache.sym_size(0),
                         length};
    require_sizes(positions, c10::SymIntArrayRef(sizes).slice(!per_sequence), "positions");
  } else {
    const SymInt start = where.toSymInt();
    SINGE_REQUIRE(start.sym_ge(0).sym_and(start.sym_le(cache.sym_size(2) - length)),
                  "expected the ", length, " tokens of ", name, " to fit in a cache of ",
                  cache.sym_size(2), ", but got start ", start);
  }
}

void kv_append(Call& call) {
  const std::array<Write, 2> writes = {
      {{call.tensor(0), call.tensor(2)}, {call.tensor(1), call.tensor(3)}}};
  const IValue& where = call.arguments[4];
  check(writes[0], where, "k");
  check(writes[1], where, "v");
  TensorRefs sources = {&writes[0].entries, &writes[1].entries};
  if (where.isTensor()) sources.push_back(&where.toTensor());
  const c10::Device device = common_device(sources);
  for (const auto& [cache, entries] : writes) {
    call.result({Sizes(cache.sym_sizes()), {}}, cache.scalar_type(), device, {sources});
  }

  const auto solve = [&](Backend& backend) {
    const size_t together = writes[0].entries.sizes() == writes[1].entries.sizes() ? 2 : 1;
    for (size_t first = 0; first < writes.size(); first += together) {
      if (writes[first].entries.numel() > 0)
        backend.solve(describe({&writes[first], together}, where), device);
    }
  };
  solve_or_decompose(device, solve, [&] {
    for (const auto& [cache, entries] : writes) {
      if (where.isTensor() && !is_zero(entries.sym_numel()))
        require_inside(where.toTensor(), cache.sym_size(2));
    }
    for (const Write& write : writes) {
      if (!is_zero(write.entries.sym_numel())) write_portably(write, where);
    }
  });
}

}  // namespace

void define_kv_append(Registry& registry) {
  const std::string tensors = "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, ";
  for (const auto& [overload, where] :
       {std::pair("", "SymInt start"), std::pair("Tensor", "Tensor positions")}) {
    registry.define({"kv_append", overload, tensors + where, "()", kv_append, nullptr, nullptr,
                     Writes::kGiven});
  }
}

}  // namespace singe
