#include "plan/march.h"

#include <bit>
#include <numeric>

#include "plan/operand.h"

namespace singe {
namespace {

constexpr int kThreads = 256;
// Each load of a warp then meets a line or two. With whole packs it would meet four times as many.
constexpr int kWordBytes = 4;
constexpr int kBytesInFlight = 32;  // of a thread
// Each lane holds its piece's stride too, and twice as many loads were 10% slower on an H100.
constexpr int kMostLoadsOfPieces = 16;
constexpr int kWantedSteps = 8;  // 32 were up to 8% slower
constexpr int kLeastSteps = 4;
// A run of more packs than this is better streamed.
constexpr int kShortRun = 12;

// While `cost_of_locating` is below this for each byte, streaming was 3% faster on an H100.
constexpr int kLeastCost = 2;

// Whether streaming would read the input by elements.
bool breaks_packs(const Problem& problem, const Operand& input) {
  const int width = kPackBytes / size_of(input.dtype);
  const Runs runs = runs_of(problem, input);
  if (runs.stride != 1) return runs.stride != 0;
  return !runs.splits_no_pack(width) && runs.length < kShortRun * width;
}

// The divisions and steps of a search that find an element.
int cost_of_locating(const Problem& problem, const Operand& input) {
  if (input.layout == Layout::kStrided) return Merged(problem, input.view).sizes.size();
  return problem.rank() + std::bit_width(input.pieces.size());
}

// Marching spreads the repeats of a broadcast further apart in time than L2 would bridge.
bool has_large_repeats(const Problem& problem, const Operand& input, const Target& target) {
  return input.layout == Layout::kStrided && std::ranges::count(input.view.strides, 0) > 0 &&
         footprint(problem, input) > target.l2_bytes / 8;
}

// How threads would march along one dim.
struct Route {
  int dim = 0;
  int64_t planes = 0, leap = 0, packs_per_step = 0, all_steps = 0;
};

Route route_along(const Problem& problem, int dim, int width) {
  int64_t slice = 1;
  for (int d = 0; d < dim; ++d) slice *= problem.dims[d].size;
  const int64_t places = problem.dims[dim].size, planes = problem.elements() / (slice * places);
  if (problem.dims[dim].role != Role::kPlain || (planes > 1 && slice * places % width != 0))
    return {};
  // A step fills a block, and if the dim is long enough it keeps to whole sectors.
  const auto leap_for = [&](int64_t multiple) {
    return round_up(divide_up(kThreads * width, slice), multiple / std::gcd(multiple, slice));
  };
  int64_t leap = leap_for(kSector / size_of(problem.operands[0].dtype));
  if (places < leap * 2 * kWantedSteps) leap = leap_for(width);
  return {dim, planes, leap, leap * slice / width, divide_up(places, leap)};
}

// Along the slowest dim that is long enough, or else the longest.
Route choose_route(const Problem& problem, int width, int wanted_steps) {
  Route best;
  for (int dim = problem.rank() - 1; dim > 0 && best.all_steps < wanted_steps; --dim) {
    const Route route = route_along(problem, dim, width);
    if (route.all_steps > best.all_steps) best = route;
  }
  return best;
}

bool can_march(const Problem& problem) {
  const Layout source = problem.operands[0].layout;
  // In the place of a hole, the kernel reads the source's first element.
  const auto is_empty = [](const Dim& dim) {
    return dim.role == Role::kPadded && dim.source_size == 0;
  };
  return problem.program->only_copies() && problem.outputs()[0].layout == Layout::kStrided &&
         (source == Layout::kStrided || source == Layout::kPadded ||
          source == Layout::kConcatenated) &&
         std::ranges::none_of(problem.dims, is_empty);
}

}  // namespace

std::optional<Launch> plan_march(const Problem& problem, const Target& target) {
  if (problem.elements() < target.resident_threads() * kLeastSteps || !can_march(problem))
    return std::nullopt;
  const Operand &input = problem.operands[0], &output = problem.outputs()[0];
  const int size = size_of(input.dtype);
  const Runs written = runs_of(problem, output);
  int width = std::max(kWordBytes / size, 1);
  while (width > 1 && !(written.aligned(width) && written.splits_no_pack(width))) width /= 2;

  // Asking for such sectors ahead took copies from 0.69 to 0.90 of memory speed on an H100.
  // Short rows of wide elements were 7% faster streamed.
  const int64_t row_bytes = written.length * size;
  const bool has_gaps = written.stride == 1 && written.boundaries != 0 &&
                        written.starts * size % kSector != 0 && row_bytes < kLineBytes &&
                        (size <= kWordBytes || row_bytes > kSector);
  const bool reads_slowly = width * size >= kWordBytes && breaks_packs(problem, input) &&
                            cost_of_locating(problem, input) >= kLeastCost * size;
  if (!(has_gaps || reads_slowly) || has_large_repeats(problem, input, target)) return std::nullopt;

  const int most_loads =
      input.layout == Layout::kConcatenated ? kMostLoadsOfPieces : kBytesInFlight;
  const int most_unroll = std::min(kBytesInFlight / size, most_loads) / width;
  const int wanted_steps = std::max(kWantedSteps, most_unroll);
  const auto [dim, planes, leap, packs_per_step, all_steps] =
      choose_route(problem, width, wanted_steps);
  if (all_steps < kLeastSteps) return std::nullopt;
  const int unroll = std::min<int64_t>(most_unroll, std::bit_ceil(uint64_t(all_steps)));
  const int64_t even_share = divide_up(all_steps, divide_up(all_steps, wanted_steps));
  const int64_t steps = round_up(even_share, unroll), turns = divide_up(all_steps, steps);
  const int64_t threads = planes * turns * packs_per_step;
  if (threads < target.resident_threads()) return std::nullopt;

  // The kernel counts a step in bytes.
  int64_t stride = output.view.strides[dim];
  for (const View& view : input.views()) stride = std::max(stride, view.strides[dim]);
  const bool steps_far = stride * leap * size > kLargestNarrowIndex;
  Launch launch("march", *problem.program, needs_wide_index(problem) || steps_far);
  launch.threads = kThreads;
  launch.blocks = divide_up(threads, kThreads);
  launch.width = width;
  launch.pack_bytes = width * size;
  launch.spell("March<", width, ", ", unroll, has_gaps ? ", true, " : ", false, ");
  add_input(launch, problem, 0, Access::kScattered);
  launch.spell(", ");
  add_output(launch, problem, 0, Access::kAligned);
  launch.spell(">");
  launch.put_index(planes);
  launch.put_index(problem.elements() / planes);
  launch.put_divider(packs_per_step);
  launch.put_divider(turns);
  launch.put_index(leap);
  launch.put_index(input.views()[0].strides[dim]);
  launch.put_index(output.view.strides[dim]);
  launch.put_index(dim, true);
  launch.put_index(steps, true);
  launch.align(8);
  return launch;
}

}  // namespace singe
