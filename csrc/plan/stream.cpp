#include <bit>

#include "plan/operand.h"
#include "plan/reuse.h"
#include "plan/strategies.h"

namespace singe {
namespace {

constexpr int kThreads = 128;
// A GPU starts a block about every 0.6 ns, in which an H200 moves nearly this much.
constexpr int kLeastBlockBytes = 3 << 10;
// Below this many packs a run, their scalar tail costs more than going by elements.
constexpr int kShortRun = 12;
// On a multiprocessor, enough to cover the latency of memory. Twice as much was 1 to 2% slower on
// an H200, except where finding an address takes long.
constexpr int kBytesInFlight = 32 << 10;
constexpr int kMaxUnroll = 8;
constexpr int kMaxLanes = 16;  // a thread's elements that each need their own address or arithmetic
// Blocks take turns between the ways of an interleaving in chunks, long enough to suit the TLB.
constexpr int kChunkShift = 7;

// Stores must be aligned. Long rows get there by shifting, short ones by narrower packs.
int fit_to_output(const Operand& output, const Runs& runs, int width) {
  if (runs.stride != 1) return 1;
  const auto can_shift = [&] {
    return output.layout == Layout::kStrided &&
           (runs.boundaries == 0 || runs.length >= kShortRun * width);
  };
  while (width > 1 && !(runs.aligned(width) && runs.splits_no_pack(width)) && !can_shift())
    width /= 2;
  return width;
}

// Locating two rows pays when locating one takes more than a division or two.
Access access_by_elements(const Problem& problem, const Operand& input, const Runs& runs,
                          int width) {
  const bool padded = input.layout == Layout::kPadded && problem.dims[0].size >= width;
  const bool deep = input.layout == Layout::kStrided && runs.length >= width &&
                    Merged(problem, input.view).sizes.size() > 2;
  return width > 2 && (padded || deep) ? Access::kTwoRows : Access::kScattered;
}

bool by_elements(Access access) {
  return access == Access::kTwoRows || access == Access::kScattered;
}

struct Choices {
  int width;
  Walk walk;
  std::vector<Access> inputs, outputs;
  int unroll = 1;
  bool is_general = false;
};

Choices choose_access(const Problem& problem, const Runs& anchor, int width) {
  const bool shifted = width > 1 && !anchor.aligned(width);
  bool has_boundaries = problem.elements() % width != 0;
  std::vector<Access> inputs, outputs;
  for (const Operand& input : problem.inputs()) {
    const Runs runs = runs_of(problem, input);
    const bool whole = runs.boundaries == 0 || (!shifted && runs.splits_no_pack(width));
    const bool worthwhile = whole || runs.length >= kShortRun * width;
    const Access by_runs = access_for(input, runs, width, !shifted);
    const bool by_packs = (worthwhile || width == 1) && by_runs != Access::kScattered;
    inputs.push_back(by_packs ? by_runs : access_by_elements(problem, input, runs, width));
    if (inputs.back() == Access::kScattered && input.layout == Layout::kPadGradient && width > 1) {
      return choose_access(problem, anchor, 1);
    }
    has_boundaries |= by_packs && !whole;
  }
  for (const Operand& output : problem.outputs()) {
    const Operand& first = problem.outputs()[0];
    const bool aligned = &output == &first || (shifted ? is_congruent(output, first, width)
                                                       : runs_of(problem, output).aligned(width));
    outputs.push_back(aligned ? Access::kAligned : Access::kScattered);
  }
  return {width,
          shifted          ? Walk::kShifted
          : has_boundaries ? Walk::kRagged
                           : Walk::kEven,
          std::move(inputs), std::move(outputs)};
}

int choose_unroll(const Problem& problem, const Choices& choices, const Target& target) {
  const int share = kBytesInFlight / target.threads_per_multiprocessor;
  int wanted = share, most = kMaxUnroll;
  const bool long_program = problem.program->nodes.size() > 16;
  for (size_t slot = 0; slot < problem.inputs().size(); ++slot) {
    const Operand& input = problem.operands[slot];
    const Access access = choices.inputs[slot];
    if (!input.moves_packs() || access == Access::kBroadcast) continue;
    if (by_elements(access) || long_program) most = std::min(most, kMaxLanes / choices.width);
    if (input.layout == Layout::kPadGradient) most = 1;
    // A search delays a thread's load. A scalar tail delays the next, but more packs only add to
    // that.
    const bool searches = input.layout == Layout::kConcatenated ||
                          input.layout == Layout::kGathered ||
                          (input.layout == Layout::kPadded && choices.walk == Walk::kEven);
    if (searches) wanted = 2 * share;
  }
  if (problem.program->nodes.size() > 128) most = 1;
  const int loaded = bytes_loaded(problem, choices.width);
  return std::bit_floor(unsigned(std::clamp(wanted / std::max(loaded, 2), 1, most)));
}

// A small problem waits on latency alone. Windows and tails add about 0.4 µs to that, and it does
// best spread over all multiprocessors. So where its sizes break up packs, it goes by elements, in
// one variant for all such sizes.
bool suits_general_variant(const Problem& problem, const Choices& choices, const Target& target) {
  const int64_t elements = problem.elements(), resident = target.resident_threads();
  if (std::ranges::count(choices.inputs, Access::kWindow) > 0) return elements <= 3 * resident;
  if (elements > resident) return false;
  for (size_t slot = 0; slot < choices.inputs.size(); ++slot) {
    const Operand& input = problem.operands[slot];
    const bool is_spliced =
        input.layout == Layout::kConcatenated || input.layout == Layout::kPadded;
    const bool is_broken = by_elements(choices.inputs[slot]);
    if (is_spliced ? is_broken || choices.walk != Walk::kEven
                   : is_broken && input.has_order() && runs_of(problem, input).stride == 1)
      return true;
  }
  return false;
}

Choices choose(const Problem& problem, const Runs& anchor, const Target& target) {
  const int widest = widest_pack(*problem.program, problem.operands, problem.dims[0].size);
  Choices choices =
      choose_access(problem, anchor, fit_to_output(problem.outputs()[0], anchor, widest));
  const int64_t elements = problem.elements(), resident = target.resident_threads();
  if (suits_general_variant(problem, choices, target)) {
    choices = choose_access(problem, anchor, 1);
    choices.unroll = 2 * elements > resident ? 2 : 1;
    choices.is_general = true;
  } else if (elements >= resident * choices.width) {
    choices.unroll = choose_unroll(problem, choices, target);
  }
  for (size_t slot = 0; slot < choices.inputs.size(); ++slot) {
    choices.inputs[slot] =
        with_caching(choices.inputs[slot], problem, problem.operands[slot], target);
  }
  return choices;
}

int choose_threads(const Problem& problem, int64_t threads, const Target& target) {
  int64_t traffic = 0;
  for (const Operand& operand : problem.operands) traffic += footprint(problem, operand);
  const bool is_large = threads >= target.resident_threads();
  return is_large && traffic < threads * (kLeastBlockBytes / kThreads) ? 2 * kThreads : kThreads;
}

}  // namespace

Launch plan_stream(Problem& problem, const Target& target) {
  Launch launch("stream", *problem.program, needs_wide_index(problem));
  launch.accumulates = problem.operands[0].layout == Layout::kPadGradient;
  const Runs anchor = runs_of(problem, problem.outputs()[0]);
  const Choices choices = choose(problem, anchor, target);
  const int width = launch.width = choices.width, unroll = choices.unroll;

  const bool shifted = choices.walk == Walk::kShifted;
  const int64_t row_length = shifted ? anchor.length : problem.elements();
  const int64_t slots_per_row = divide_up(row_length + (shifted ? width - 1 : 0), width);
  const int64_t slots = problem.elements() / row_length * slots_per_row;
  const int compiled_unroll = choices.is_general ? 2 : unroll;
  launch.threads = choose_threads(problem, slots / unroll, target);
  launch.most_threads = 2 * kThreads;
  const auto [parts, ways] = interleaving_for_reuse(problem, target);
  const int chunk_shift = ways > 1 ? kChunkShift : 0;
  const int64_t chunks = divide_up(slots, unroll * launch.threads << chunk_shift);
  const int64_t chunks_per_way = divide_up(chunks, parts);
  launch.blocks = round_up(chunks, ways * chunks_per_way) << chunk_shift;
  launch.pack_bytes = width * largest_element(problem.operands);
  if (choices.walk != Walk::kEven) {
    launch.shared_bytes = launch.threads * compiled_unroll * (launch.wide_index ? 8 : 4);
  }

  launch.put_index(slots);
  launch.put_index(row_length);
  launch.put_divider(slots_per_row);
  launch.put_divider(ways, true);
  launch.put_divider(chunks_per_way, true);
  launch.put_index(chunk_shift, true);
  launch.put_index(unroll * launch.threads, true);
  launch.put_index(unroll < compiled_unroll ? slots : launch.threads, true);
  launch.spell("Stream<Program, ", name_of(choices.walk), ", ", width, ", ", compiled_unroll, ", ");
  add_inputs(launch, problem, choices.inputs, 0, choices.is_general);
  launch.spell(", ");
  add_outputs(launch, problem, choices.outputs);
  launch.spell(">");
  return launch;
}

}  // namespace singe
