#include "plan/overlap.h"

#include <numeric>
#include <vector>

namespace singe {
namespace {

constexpr int kMostSteps = 1 << 16;

// Can multiples of some strides, each taken between 0 and its `most` times, add up to a target?
class Equation {
 public:
  void add(int64_t stride, int64_t most) {
    if (stride == 0 || most == 0) return;
    const auto same = std::ranges::find(terms_, stride, &Term::stride);
    same == terms_.end() ? terms_.push_back({stride, most}) : void(same->most += most);
  }

  bool may_reach(int64_t target) {
    std::ranges::sort(terms_, {}, &Term::stride);
    int64_t reach = 0, divisor = 0;
    for (Term& term : terms_) {
      term.reach_below = reach;
      term.divisor = divisor = std::gcd(divisor, term.stride);
      reach += term.stride * term.most;
    }
    return target >= 0 && target <= reach && search(terms_.size(), target);
  }

 private:
  struct Term {
    int64_t stride, most;
    int64_t reach_below = 0, divisor = 0;  // of the smaller terms; of those and this one
  };

  // In ordinary views the smaller strides cannot span a larger one twice, so this hardly branches.
  bool search(size_t count, int64_t target) {
    if (count == 0) return target == 0;
    const Term& term = terms_[count - 1];
    if (target % term.divisor != 0) return false;
    const int64_t fewest =
        std::max<int64_t>(target - term.reach_below + term.stride - 1, 0) / term.stride;
    for (int64_t times = std::min(term.most, target / term.stride); times >= fewest; --times) {
      if (++steps_ > kMostSteps || search(count - 1, target - times * term.stride)) return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  int steps_ = 0;
};

// Adds a term for each way to move within a region, and returns the offset of its last byte.
int64_t add_bytes_of(const Region& region, int64_t unit, Equation& equation) {
  int64_t last = region.element_bytes - unit;
  equation.add(unit, last / unit);
  for (int dim = 0; dim < region.sizes.size(); ++dim) {
    const int64_t stride = region.strides[dim] * region.element_bytes;
    equation.add(stride, region.sizes[dim] - 1);
    last += stride * (region.sizes[dim] - 1);
  }
  return last;
}

}  // namespace

// A byte counted from the start of `a` is also one counted back from the end of `b`.
bool may_overlap(const Region& a, const Region& b) {
  const int64_t distance = b.address - a.address;
  const int64_t unit = std::gcd(std::gcd(a.element_bytes, b.element_bytes), distance);
  Equation equation;
  add_bytes_of(a, unit, equation);
  return equation.may_reach(distance + add_bytes_of(b, unit, equation));
}

// Two elements coincide if going forward along some dim is undone by moves along faster ones.
bool may_overlap_itself(const Region& region) {
  const Order order = order_by(region.sizes.size(), [&](int dim) { return region.strides[dim]; });
  int64_t reach = 0;
  for (int at = 0; at < order.size(); ++at) {
    const int64_t stride = region.strides[order[at]], most = region.sizes[order[at]] - 1;
    if (most > 0 && stride <= reach) {
      Equation equation;
      equation.add(stride, most - 1);
      for (int faster = 0; faster < at; ++faster) {
        equation.add(region.strides[order[faster]], 2 * (region.sizes[order[faster]] - 1));
      }
      if (equation.may_reach(reach - stride)) return true;
    }
    reach += stride * most;
  }
  return false;
}

}  // namespace singe
