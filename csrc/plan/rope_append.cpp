#include "plan/rope_append.h"

#include <bit>

#include "plan/rotary.h"

namespace singe {

void lift(RopeAppend& a, Bindings& bindings) {
  bindings.add_to_key({static_cast<int>(a.dtype), static_cast<int>(a.angle),
                       static_cast<int>(a.length), a.batch, a.query_heads, a.key_heads, a.head_size,
                       a.turned_pairs, a.capacity, a.interleaved, std::bit_cast<int64_t>(a.eps),
                       std::bit_cast<int64_t>(a.weight_offsets)});
  for (int kind = 0; kind < 3; ++kind)
    bindings.lift(a.inputs[kind]), bindings.lift(a.outputs[kind]);
  for (OptionalHeads& weight : a.norm_weights) lift(weight, bindings);
  for (View* view : {&a.cos, &a.sin, &a.lengths}) bindings.lift(*view);
}

void plan(const RopeAppend& a, const Target&, std::vector<Launch>& launches) {
  // It waits on latency alone, so it loses nothing by wide indices, and needs no check of its
  // reach.
  Launch launch("rope_append", turning_program(DType::F32, DType::F32), true);
  const int64_t heads = a.query_heads + 2 * a.key_heads;
  launch.threads = 128;
  launch.blocks = divide_up(a.batch * heads * kWarpSize, launch.threads);
  launch.pack_bytes = size_of(a.dtype);
  launch.spell("RopeAppend<Program, ");
  for (const DType dtype : {a.dtype, a.angle, a.length})
    launch.spell(traits(dtype).device_type, ", ");
  launch.spell(int(divide_up(a.head_size / 2, kWarpSize)), ">");
  for (const View& view : a.inputs) put_heads(launch, view);
  for (const View& view : a.outputs) put_heads(launch, view);
  for (const OptionalHeads& weight : a.norm_weights) put_heads(launch, weight.view);
  for (const View* view : {&a.cos, &a.sin, &a.lengths}) put_heads(launch, *view);
  launch.put(a.eps);
  launch.put(a.weight_offsets);
  launch.put_divider(heads, true);
  for (const int64_t field : {a.query_heads, a.key_heads, a.batch, a.head_size / 2, a.turned_pairs,
                              a.capacity, int64_t(a.interleaved)})
    launch.put_index(field, true);
  launch.align(8);
  add_launch(std::move(launch), launches);
}

}  // namespace singe
