#include "plan/strategies.h"

namespace singe {
namespace {

enum { kChannels, kTokens, kHeads, kBatch };

void put_heads(Launch& launch, const View& view) {
  launch.put_bound(view.slot, view.address);
  for (const int64_t stride : view.strides) launch.put_index(stride);
}

}  // namespace

Launch plan_rotary(const Problem& problem, const Target& target) {
  const Operand &x = problem.operands[0], &cos = problem.operands[1], &sin = problem.operands[3];
  const Operand& y = problem.outputs()[0];
  const Rotation& rotation = problem.rotation;
  const int64_t channels = problem.dims[kChannels].size, half = rotation.channels / 2;
  const int64_t tokens = problem.dims[kTokens].size, heads = problem.dims[kHeads].size;

  uint64_t grain = channels | half | kPackBytes / std::max(size_of(y.dtype), size_of(cos.dtype));
  for (const Operand* operand : {&x, &cos, &sin, &y}) {
    for (const View& view : operand->views()) {
      grain |= (view.strides[kChannels] != 1) | view.address / size_of(operand->dtype);
      grain |= view.strides[kTokens] | view.strides[kHeads] | view.strides[kBatch];
    }
  }
  Launch launch("rotary", *problem.program, needs_wide_index(problem));
  const int width = launch.width = grain & -grain;
  const int64_t slots = (channels - half) / width;
  const bool small = problem.elements() < int64_t(target.multiprocessors) * 4096 * width;
  const int group = small ? 1 : width < 4 ? 4 : 2;
  const int64_t groups = divide_up(heads, group);
  const int64_t items = slots * tokens * groups * problem.dims[kBatch].size;
  const Dims& order = y.pieces[0].strides;
  const bool heads_are_inner = order[kHeads] < order[kTokens];
  launch.threads = 128;
  launch.blocks = divide_up(items, launch.threads);
  launch.pack_bytes = width * size_of(y.dtype);

  launch.spell("Rotary<Program, ", traits(x.dtype).device_type, ", ", traits(cos.dtype).device_type,
               ", ", traits(y.dtype).device_type, rotation.interleaved ? ", true" : ", false",
               rotation.transposed ? ", true" : ", false",
               rotation.half_width ? ", true, " : ", false, ", width, ", ", group, ">");
  for (const Operand* operand : {&x, &y, &cos, &sin}) {
    for (const View& view : operand->views()) put_heads(launch, view);
  }
  launch.put_divider(slots);
  launch.put_divider(heads_are_inner ? groups : tokens);
  launch.put_divider(heads_are_inner ? tokens : groups);
  for (const int64_t field :
       {items, half / width, half, x.pieces[0].extent, heads, int64_t(heads_are_inner)}) {
    launch.put_index(field);
  }
  launch.align(8);
  return launch;
}

}  // namespace singe
