#include <bit>

#include "plan/operand.h"
#include "plan/reuse.h"
#include "plan/strategies.h"

namespace singe {
namespace {

constexpr int kMaxLanes = 32;      // the elements that a thread can hold, in float32 registers
constexpr int kPacksInFlight = 2;  // one was 3 to 6% slower on an H100, and four no faster
constexpr int kMaxThreads = 1024;
static_assert(kMaxLanes * kMaxThreads == kLongestRow);

}  // namespace

Launch plan_row(Problem& problem, const Target& target) {
  // Rows follow the output's order, but the row itself stays first whatever its stride.
  View order = problem.outputs()[0].view;
  order.strides[0] = 1;
  simplify(problem, order);
  Launch launch("row", *problem.program, needs_wide_index(problem));
  const int64_t length = problem.dims[0].size, rows = problem.elements() / length;

  int width = widest_pack(*problem.program, problem.operands);
  const int widest = width;
  for (const Operand& output : problem.outputs()) {
    const Runs runs = runs_of(problem, output);
    while (width > 1 && !(length % width == 0 && runs.aligned(width))) width /= 2;
  }
  // A small problem waits on latency, so it takes all the threads it can use. It also has only two
  // widths, so that a growing row compiles few kernels.
  const bool small = problem.elements() < int64_t(target.multiprocessors) * 1024 * widest;
  if (small && width < widest) width = 1;
  const int64_t slots = length / width;
  const int wanted = small ? 1 : std::min(kPacksInFlight * widest, kMaxLanes) / width;
  const int lanes =
      std::min<uint64_t>(std::bit_ceil(uint64_t(divide_up(slots, wanted))), kMaxThreads);
  const int needed = divide_up(slots, lanes),
            unroll = small ? std::bit_ceil(unsigned(needed)) : needed;

  launch.threads = std::max(lanes, small ? 256 : 128);
  launch.blocks = divide_up(rows, launch.threads / lanes);
  launch.width = width;
  launch.pack_bytes = width * largest_element(problem.operands);
  if (lanes > kWarpSize)
    launch.shared_bytes = problem.program->row_steps * kWarpSize * sizeof(double);
  launch.put_index(rows);
  launch.put_index(slots);
  launch.put_index(std::countr_zero(unsigned(lanes)), true);
  launch.spell("Row<Program, ", width, ", ", unroll, ", List<");
  for (int slot = 0; slot < std::ssize(problem.inputs()); ++slot) {
    const Operand& input = problem.operands[slot];
    const Access access = access_for(input, runs_of(problem, input), width, true);
    add_input(launch, problem, slot, with_caching(access, problem, input, target), 1);
  }
  launch.spell(">, List<");
  for (int slot = 0; slot < std::ssize(problem.outputs()); ++slot) {
    add_output(launch, problem, slot, Access::kAligned, 1);
  }
  launch.spell(">>");
  return launch;
}

}  // namespace singe
