#include <bit>

#include "plan/operand.h"
#include "plan/strategies.h"

namespace singe {
namespace {

// Below this many packs a run, mending the broken ones costs more than going by elements.
#define kShortRun knob(5, 12)
// With a multiprocessor's 2048 threads, enough to cover the latency of memory. Twice as much was 1 to
// 2% slower on an H200, except where finding an address takes long.
#define kBytesInFlight knob(6, 16)
constexpr int kMaxUnroll = 8;
constexpr int kMaxLanes = 16;  // a thread's elements that each need their own address or arithmetic
// More stores in a row from one thread are slower than reading again from L2.
#define kMaxFanOut knob(7, 4)

// Takes out a dim that no input varies along, so that each value is read and computed once.
FanOut take_fan_out(Problem& problem, int width) {
  if (problem.outputs().size() > 1 || !only_strided(problem)) return {};
  const Operand& output = problem.outputs()[0];
  const int64_t line = 128 / size_of(output.dtype);
  for (int dim = 1; dim < problem.rank(); ++dim) {
    FanOut fan = {kMaxFanOut, output.view.strides[dim]};
    while (problem.dims[dim].size % fan.copies != 0) --fan.copies;
    const bool repeats = std::ranges::all_of(problem.inputs(), [&](const Operand& input) {
      return input.layout == Layout::kImmediate || input.view.strides[dim] == 0;
    });
    if (!repeats || fan.copies == 1 || fan.stride % width != 0 || fan.stride < line) continue;
    problem.dims[dim].size /= fan.copies;
    problem.operands.back().view.strides[dim] *= fan.copies;
    simplify(problem, output.view);
    return fan;
  }
  return {};
}

// Stores must be aligned. Long rows get there by shifting, short ones by narrower packs.
int fit_to_output(const Operand& output, const Runs& runs, int width) {
  if (runs.stride != 1) return 1;
  const auto can_shift = [&] {
    return output.layout == Layout::kStrided && (runs.breaks == 0 || runs.length >= kShortRun * width);
  };
  while (width > 1 && !(runs.aligned(width) && runs.unbroken(width)) && !can_shift()) width /= 2;
  return width;
}

// Where the outputs are far apart that read the same part of a large broadcast input, L2 has lost it
// in between. Returns how many parts of the output should advance together instead.
int64_t ways_for_reuse(const Problem& problem, const Target& target) {
  if (!only_strided(problem)) return 1;
  int64_t traffic = 0, ways = 1;
  for (const Operand& operand : problem.operands) traffic += footprint(problem, operand);
  for (const Operand& input : problem.inputs()) {
    int64_t periods = 1;
    for (int dim = problem.rank(); input.layout == Layout::kStrided && dim-- > 1;) {
      periods *= problem.dims[dim].size;
      const bool evicted = traffic / periods > target.l2_bytes / knob(8, 2);
      if (input.view.strides[dim] == 0 && input.view.strides[dim - 1] != 0 && evicted) {
        ways = std::max(ways, periods);
      }
    }
  }
  return ways;
}

Access access_by_elements(const Problem& problem, const Operand& input, const Runs& runs, int width) {
  const bool padded = input.layout == Layout::kPadded && problem.dims[0].size >= width;
  const bool deep = input.layout == Layout::kStrided && runs.length >= width &&
                    Merged(problem, input.view).sizes.size() > knob(25, 2);
  return width > 2 && (padded || deep) ? Access::kTwoRows : Access::kScattered;
}

bool by_elements(Access access) { return access == Access::kTwoRows || access == Access::kScattered; }

struct Choices {
  int width;
  Walk walk;
  std::vector<Access> access;  // for each operand
};

Choices choose_access(const Problem& problem, const Runs& anchor, int width) {
  const bool shifted = width > 1 && !anchor.aligned(width);
  bool breaks = problem.elements() % width != 0;
  std::vector<Access> access;
  access.reserve(problem.operands.size());
  for (const Operand& input : problem.inputs()) {
    const Runs runs = runs_of(problem, input);
    const bool unbroken = runs.breaks == 0 || (!shifted && runs.unbroken(width));
    const bool worthwhile = unbroken || runs.length >= kShortRun * width;
    const Access by_runs = access_for(input, runs, width, !shifted);
    const bool by_packs = (worthwhile || width == 1) && by_runs != Access::kScattered;
    access.push_back(by_packs ? by_runs : access_by_elements(problem, input, runs, width));
    if (access.back() == Access::kScattered && input.layout == Layout::kFolded && width > 1) {
      return choose_access(problem, anchor, 1);
    }
    breaks |= by_packs && !unbroken;
  }
  for (const Operand& output : problem.outputs()) {
    const Operand& first = problem.outputs()[0];
    const bool aligned = &output == &first || (shifted ? is_congruent(output, first, width) : runs_of(problem, output).aligned(width));
    access.push_back(aligned ? Access::kAligned : Access::kScattered);
  }
  return {width, shifted ? Walk::kShifted : breaks ? Walk::kRagged : Walk::kEven, std::move(access)};
}

int choose_unroll(const Problem& problem, const Choices& choices, int64_t slots,
                  const Target& target) {
  int loaded = 0, wanted = kBytesInFlight, most = kMaxUnroll;
  const bool long_program = problem.program->nodes.size() > 16;
  for (size_t slot = 0; slot < problem.inputs().size(); ++slot) {
    const Operand& input = problem.operands[slot];
    const Access access = choices.access[slot];
    if (!input.moves_packs() || access == Access::kBroadcast) continue;
    loaded += choices.width * size_of(input.dtype);
    if (by_elements(access) || long_program) most = std::min(most, kMaxLanes / choices.width);
    if (input.layout == Layout::kFolded) most = 1;
    const bool searches = input.layout != Layout::kStrided;
    const bool mends = choices.walk != Walk::kEven;
    const int factor = searches && mends && input.layout == Layout::kSpliced ? 4 : searches || (mends && knob(27, 0) == 0) ? 2 : 1;
    wanted = std::max(wanted, kBytesInFlight * factor);
  }
  if (problem.program->nodes.size() > 128) most = 1;
  const int unroll = std::bit_floor(unsigned(std::clamp(wanted / std::max(loaded, 2), 1, most)));
  // A small problem waits on latency alone, and does best spread over all multiprocessors.
  return slots < int64_t(target.multiprocessors) * knob(9, 2048) ? 1 : unroll;
}

}  // namespace

Launch plan_stream(Problem& problem, const Target& target) {
  Launch launch("stream", *problem.program, needs_wide_index(problem));
  launch.threads = knob(0, 128);
  const int widest = widest_pack(*problem.program, problem.operands);
  const FanOut fan = take_fan_out(problem, widest);
  const Runs anchor = runs_of(problem, problem.outputs()[0]);
  const Choices choices =
      choose_access(problem, anchor, fit_to_output(problem.outputs()[0], anchor, widest));
  const int width = launch.width = choices.width;

  const bool shifted = choices.walk == Walk::kShifted;
  const int64_t row_length = shifted ? anchor.length : problem.elements();
  const int64_t slots_per_row = divide_up(row_length + (shifted ? width - 1 : 0), width);
  const int64_t slots = problem.elements() / row_length * slots_per_row;
  const int unroll = choose_unroll(problem, choices, slots, target);
  const int64_t ways = ways_for_reuse(problem, target);
  const int chunk_shift = ways > 1 ? knob(18, 8) : 0;
  const int64_t chunks_per_way = divide_up(slots, ways * unroll * launch.threads << chunk_shift);
  launch.blocks = ways * chunks_per_way << chunk_shift;
  launch.pack_bytes = width * largest_element(problem.operands);
  launch.resident_blocks = knob(10, 0);
  if (choices.walk != Walk::kEven) {
    launch.shared_bytes = launch.threads * unroll * (launch.wide_index ? 8 : 4);
  }

  launch.put_index(slots);
  launch.put_index(row_length);
  launch.put_divider(slots_per_row);
  launch.put_divider(ways);
  launch.put_index(chunks_per_way);
  launch.put_index(chunk_shift);
  launch.spell("Stream<Program, ", name_of(choices.walk), ", ", width, ", ", unroll, ", List<");
  const int inputs = problem.inputs().size();
  for (int slot = 0; slot < inputs; ++slot) add_input(launch, problem, slot, choices.access[slot]);
  launch.spell(">, List<");
  for (int slot = 0; slot < std::ssize(problem.outputs()); ++slot) {
    add_output(launch, problem, slot, choices.access[inputs + slot], fan);
  }
  launch.spell(">>");
  return launch;
}

}  // namespace singe
