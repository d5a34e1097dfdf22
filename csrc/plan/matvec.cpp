#include "plan/matvec.h"

#include <bit>

#include "plan/operand.h"
#include "plan/planner.h"
#include "program/device_code.h"

namespace singe {
namespace {

constexpr int kTileRows = 16, kFragmentWidth = 8, kStepColumns = 32;
// A kernel fills every multiprocessor. With half that, the next one's early blocks crowd onto some
// of them, which was 16% slower on an H100.
constexpr int kWarps = 8, kBlocksPerMultiprocessor = 2;
// Every block repeats the prologue. For 4 vectors that took 9 µs longer than a launch of its own.
constexpr int kMostPrologueVectors = 2, kMostPrologueBytes = 32 << 10;

bool has_aligned_rows(const View& view, DType dtype) {
  uintptr_t offsets = view.address;
  for (int dim = 1; dim < view.strides.size(); ++dim) offsets |= view.strides[dim] * size_of(dtype);
  return view.strides[0] == 1 && offsets % kPackBytes == 0;
}

// Shared memory holds the cells of the prologue's reductions, the vectors, and the partial sums.
int cell_bytes(const Matvec& m) {
  return m.prologue.program->reductions.size() * kWarpSize * row_cell_bytes(*m.prologue.program);
}

// Two quads read at once, so the pitch puts neighbouring vectors in other banks.
int pitch_of(const Matvec& m) {
  return round_up(m.columns * size_of(m.dtype), kLineBytes) + kLineBytes / 2;
}

// The block's threads share out the vectors.
void add_shared_vectors(Launch& launch, const Matvec& m) {
  const Problem& prologue = m.prologue;
  const int width = launch.width =
      std::min(widest_pack(*prologue.program, prologue.operands), kPackBytes / size_of(m.dtype));
  const int lanes = launch.threads / std::bit_ceil<uint64_t>(m.vector_count);
  const int64_t slots = m.columns / width;
  launch.parts.push_back({"Prologue", prologue.program, true});
  launch.spell("SharedVectors<", traits(m.dtype).device_type, ", Row<Prologue, kReduced, ", width,
               ", ", int(divide_up(slots, lanes)), ", 1, 0, ");
  launch.put_index(m.vector_count);
  launch.put_index(slots);
  launch.put_index(std::countr_zero(unsigned(lanes)), true);
  launch.put_index(launch.threads / lanes, true);
  launch.put_index(0, true);
  std::vector<Access> access;
  for (const Operand& input : prologue.inputs())
    access.push_back(access_for(input, runs_of(prologue, input), width, true));
  add_inputs(launch, prologue, access, 1);
  launch.spell(", List<SharedOutput<", traits(m.dtype).device_type, ">>>>");
  launch.put(uint32_t(cell_bytes(m)));
  launch.put(uint32_t(pitch_of(m)));
}

void add_global_vectors(Launch& launch, const Matvec& m) {
  const View& view = m.prologue.inputs()[0].view;
  const bool aligned = m.columns % kFragmentWidth == 0 && has_aligned_rows(view, m.dtype);
  launch.spell("GlobalVectors<", traits(m.dtype).device_type, aligned ? ", true>" : ", false>");
  launch.put_bound(view.slot, view.address);
  for (const int64_t stride : view.strides) launch.put_index(stride);
}

void put_matrices(Launch& launch, const Matvec& m) {
  int64_t tiles = 0, outputs = 0;
  for (size_t index = 0; index < kMostMatrices; ++index) {
    const Matvec::Matrix& matrix = m.matrices[std::min(index, m.matrices.size() - 1)];
    launch.put_bound(matrix.weights.slot, matrix.weights.address);
    matrix.bias ? launch.put_bound(matrix.bias->slot, matrix.bias->address)
                : launch.put(uint64_t(0));
    for (const int64_t field :
         {matrix.weights.strides[0], matrix.weights.strides[1],
          matrix.bias ? matrix.bias->strides[0] : 0, matrix.rows, tiles, outputs}) {
      launch.put_index(field);
    }
    if (m.paired || index >= m.matrices.size()) continue;
    tiles += divide_up(matrix.rows, kTileRows);
    outputs += matrix.rows;
  }
}

void put_routing(Launch& launch, const Matvec& m) {
  const Matvec::Routing& routing = *m.routing;
  const Matvec::Matrix &first = m.matrices.front(), &last = m.matrices.back();
  launch.put_bound(routing.experts.slot, routing.experts.address);
  for (const int64_t field :
       {routing.experts.strides[0], routing.expert_count, first.weights.strides[2],
        last.weights.strides[2], first.bias ? first.bias->strides[1] : 0,
        last.bias ? last.bias->strides[1] : 0}) {
    launch.put(field);
  }
  launch.put_index(routing.has_own_vectors ? m.vector_count : 0, true);
  launch.align(8);
}

// How many blocks share out the tiles of the matrices, or of each expert that is listed.
int64_t blocks_for(const Matvec& m, const Target& target, int64_t tiles) {
  int64_t blocks = int64_t(target.multiprocessors) * kBlocksPerMultiprocessor;
  // Several vectors may choose the same expert and leave entries empty. Smaller shares fill those
  // gaps.
  if (m.routing) blocks = blocks * (m.vector_count > 1 ? 4 : 1) / m.routing->entries;
  return std::clamp<int64_t>(blocks, 1, tiles);
}

}  // namespace

bool suits_prologue(const Program& prologue, int64_t vectors, int64_t columns) {
  return vectors <= kMostPrologueVectors && columns % kFragmentWidth == 0 &&
         prologue.reductions.size() <= 4 &&
         vectors * columns * size_of(prologue.outputs[0].dtype) <= kMostPrologueBytes;
}

void lift(Matvec& m, Bindings& bindings) {
  bindings.add_to_key(
      {static_cast<int>(m.dtype), m.paired, std::ssize(m.matrices), m.routing.has_value()});
  if (m.routing) {
    bindings.add_to_key({m.routing->entries, m.routing->expert_count, m.routing->has_own_vectors});
    bindings.lift(m.routing->experts);
  }
  for (Matvec::Matrix& matrix : m.matrices) {
    bindings.add_to_key({matrix.rows, matrix.bias.has_value()});
    bindings.lift(matrix.weights);
    if (matrix.bias) bindings.lift(*matrix.bias);
  }
  lift(m.prologue, bindings);
  lift(m.epilogue, bindings);
}

void plan(Matvec& m, const Target& target, std::vector<Launch>& launches) {
  bool aligned = m.columns % kFragmentWidth == 0;
  bool wide_index = needs_wide_index(m.prologue) || needs_wide_index(m.epilogue);
  int64_t tiles = 0;
  for (const Matvec::Matrix& matrix : m.matrices) {
    const Dims& strides = matrix.weights.strides;
    aligned = aligned && has_aligned_rows(matrix.weights, m.dtype);
    wide_index = wide_index ||
                 m.columns * strides[0] + matrix.rows * strides[1] > kLargestNarrowIndex ||
                 (matrix.bias && matrix.rows * matrix.bias->strides[0] > kLargestNarrowIndex);
    tiles += divide_up(matrix.rows, kTileRows);
  }
  if (m.paired) tiles = divide_up(m.matrices[0].rows, kTileRows / 2);
  Launch launch("matvec", *m.epilogue.program, wide_index);
  launch.parts[0].name = "Epilogue";
  const int vectors = std::bit_ceil<uint64_t>(m.vector_count);
  // A lane keeps 256 bytes of weights in flight, or half that beside the fragments of many vectors.
  const int most_unroll = (vectors > 4 ? 4 : 8) * 2 / size_of(m.dtype) / (aligned ? 1 : 2);
  const int64_t steps = divide_up(m.columns, kWarps * kStepColumns);
  const int unroll = divide_up(steps, divide_up(steps, std::max(most_unroll, 1)));
  launch.threads = kWarps * kWarpSize;
  launch.resident_blocks = kBlocksPerMultiprocessor;
  const int64_t blocks = blocks_for(m, target, tiles);
  launch.blocks = blocks * (m.routing ? m.routing->entries : 1);
  launch.accumulates = true;

  const bool is_computed = !m.prologue.program->only_copies();
  const int first_partial = is_computed ? cell_bytes(m) + m.vector_count * pitch_of(m) : 0;
  launch.shared_bytes = first_partial + 2 * kWarps * vectors * kTileRows * sizeof(float);

  launch.spell("Matvec<Epilogue, ", traits(m.dtype).device_type, m.paired ? ", true" : ", false",
               aligned ? ", true" : ", false",
               m.columns % (kWarps * unroll * kStepColumns) == 0 ? ", true, " : ", false, ",
               vectors, ", ", unroll, ", ");
  launch.put_index(m.columns);
  launch.put_index(tiles);
  for (const int64_t field : {m.vector_count, blocks, int64_t(first_partial)})
    launch.put_index(field, true);
  launch.align(8);
  const int products = 1 + m.paired;
  launch.spell_list(m.epilogue.inputs().size() - products, [&](int operand) {
    add_input(launch, m.epilogue, products + operand, Access::kAligned, 1);
  });
  launch.spell(", ");
  add_output(launch, m.epilogue, 0, Access::kAligned, 1);
  launch.spell(", ");
  if (m.routing) put_routing(launch, m);
  put_matrices(launch, m);
  is_computed ? add_shared_vectors(launch, m) : add_global_vectors(launch, m);
  launch.spell(m.routing ? ", Routed>" : ">");
  launch.width = aligned ? kPackBytes / size_of(m.dtype) : 1;
  launch.pack_bytes = launch.width * size_of(m.dtype);
  add_launch(std::move(launch), launches);
}

}  // namespace singe
