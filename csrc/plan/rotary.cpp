#include "plan/rotary.h"

#include "program/builder.h"

namespace singe {
namespace {

// In the order of the kernel's fields.
template <class AnyRotation>
auto views_of(AnyRotation& r) {
  return std::array{&r.inputs[0], &r.inputs[1], &r.outputs[0], &r.outputs[1], &r.cos, &r.sin};
}

}  // namespace

const Program& turning_program(DType x, DType angle) {
  Builder builder;
  const DType result = promote(x, angle);
  std::vector<Value> inputs;
  for (const DType dtype : {x, angle, x, computed(angle)})
    inputs.push_back(builder.cast(builder.input({dtype, Kind::tensor}), computed(result)));
  const Value turned = apply(Op::fma, inputs[0], inputs[1], apply(Op::mul, inputs[2], inputs[3]));
  builder.output(builder.cast(turned, result));
  return builder.finish();
}

void lift(Rotation& r, Bindings& bindings) {
  bindings.add_to_key({int64_t(r.input), int64_t(r.angle), r.interleaved, r.transposed,
                       r.half_width, r.batch, r.query_heads, r.key_heads, r.tokens, r.head_size,
                       r.rotary_dim});
  for (View* view : views_of(r)) bindings.lift(*view);
}

void plan(const Rotation& r, const Target& target, std::vector<Launch>& launches) {
  const DType result = promote(r.input, r.angle);
  const DType dtypes[] = {r.input, r.input, result, result, r.angle, r.angle};
  const int64_t heads = r.query_heads + r.key_heads, half = r.rotary_dim / 2;
  const int64_t elements = r.head_size * r.tokens * heads * r.batch;

  uint64_t grain = r.head_size | half | kPackBytes / size_of(result);
  int64_t reach = elements;
  for (int index = 0; const View* view : views_of(r)) {
    grain |= (view->strides[kChannels] != 1) | view->address / size_of(dtypes[index++]);
    grain |= view->strides[kTokens] | view->strides[kHeads] | view->strides[kBatch];
    reach = std::max(reach, reach_of(*view, {r.head_size, r.tokens, heads, r.batch}));
  }
  Launch launch("rotary", turning_program(r.input, r.angle), reach > kLargestNarrowIndex);
  const int width = launch.width = grain & -grain;
  const int64_t slots = (r.head_size - half) / width;
  const bool small = elements < 2 * target.resident_threads() * width;
  const int group = small ? 1 : width < 4 ? 4 : 2;
  const int64_t groups = divide_up(heads, group);
  const int64_t items = slots * r.tokens * groups * r.batch;
  const Dims& order = r.outputs[0].strides;
  const bool heads_are_inner = order[kHeads] < order[kTokens];
  launch.threads = 128;
  launch.blocks = divide_up(items, launch.threads);
  launch.pack_bytes = width * size_of(result);

  launch.spell("Rotary<Program, ");
  for (const DType dtype : {r.input, r.angle, result})
    launch.spell(traits(dtype).device_type, ", ");
  for (const bool option : {r.interleaved, r.transposed, r.half_width})
    launch.spell(option ? "true, " : "false, ");
  launch.spell(width, ", ", group, ">");
  for (const View* view : views_of(r)) put_heads(launch, *view);
  launch.put_divider(slots);
  launch.put_divider(heads_are_inner ? groups : r.tokens);
  launch.put_divider(heads_are_inner ? r.tokens : groups);
  for (const int64_t field :
       {items, half / width, half, r.query_heads, heads, int64_t(heads_are_inner)}) {
    launch.put_index(field);
  }
  launch.align(8);
  add_launch(std::move(launch), launches);
}

}  // namespace singe
