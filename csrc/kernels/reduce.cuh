// The reducing strategy: a prologue on each element, a combiner, and an epilogue on each result.
//
// The elements form a matrix of kept by reduced indices. Packs run along whichever of the two holds
// the fastest dim in memory, and the planner lays threads over both in memory order. Where outputs
// are few, several blocks share each one, and the last to finish merges their states in a fixed
// order: one launch, and the same bits every time.
#pragma once

#include "gathered.cuh"
#include "matrix.cuh"
#include "rendezvous.cuh"
#include "rescaled.cuh"

namespace singe {

struct alignas(8) ReduceShape {
  Index kept_slots, reduced_slots;  // a slot is a pack on the packed side, an element on the other
  Index row_length;                 // packs do not cross rows of the packed side
  Divider<Index> slots_per_row;     // or of a stripe of it
  Divider<Index> rows;              // of the packed side, which a striped walk goes down
  Index slots_per_split;
  // A thread's number is (far reduced lane, kept lane, near reduced lane), the last fastest.
  Divider<u32> near_lanes, kept_lanes;
  u32 far_lanes;
  Divider<u32> groups;  // of blocks that share outputs
  u32 splits;
};

// Maps a reduced index, which follows memory, to the position that an arg-reduction reports.
template <int kRank>
struct alignas(8) Positions {
  Offsets<Index, kRank> position_of;
};

// A thread owns `kOwned` kept slots, and reads `kUnroll` reduced slots of each at a time. Only
// with `kSplit` may `splits` be more than 1.
template <class Prologue, class Epilogue, class Combiner, Along kAlong, Walk kWalk, int kWidth,
          int kOwned, int kUnroll, bool kSplit, int kPositionRank, class Inputs, class Out>
struct Reduce;

template <class Prologue, class Epilogue, class Combiner, Along kAlong, Walk kWalk, int kWidth,
          int kOwned, int kUnroll, bool kSplit, int kPositionRank, class... In, class Out>
struct Reduce<Prologue, Epilogue, Combiner, kAlong, kWalk, kWidth, kOwned, kUnroll, kSplit,
              kPositionRank, List<In...>, Out>
    : ReduceShape, Positions<kPositionRank>, In..., Out {
  using Value = typename Combiner::Value;
  using State = typename Combiner::State;

  static constexpr int kKeptWidth = kAlong == kKept ? kWidth : 1;
  static constexpr int kReducedWidth = kWidth / kKeptWidth;
  static constexpr int kStates = kOwned * kKeptWidth;

  struct Fetched : In::Fetched... {};
  using States = Lanes<State, kStates>;

  struct Span {
    Index first;
    u32 count;
  };

  struct ThreadCoordinates {
    u32 near, kept, far;
    u32 reduced;   // the reduced lane, near and far together
    bool present;  // the lanes need not fill the block
  };

  Combiner combiner;
  Rendezvous rendezvous;

  SINGE_FN void run() const {
    const ThreadCoordinates at = find_coordinates();
    u32 split = block_index();
    const u32 group = kSplit ? groups.take(split) : split;
    Span kept[kOwned];
#pragma unroll
    for (int o = 0; o < kOwned; ++o) {
      const Index slot = (Index(group) * kOwned + o) * kept_lanes.divisor + at.kept;
      kept[o] = span_of<kAlong == kKept>(slot, at.present && slot < kept_slots);
    }

    wait_for_previous_kernel();
    const bool is_split = kSplit && splits > 1;
    const u64 peeked = is_split ? rendezvous.peek(group) : 0;
    States states = accumulate(kept, at, kSplit ? split : 0);
    // A loop, so that the code of `merge_lanes` is compiled once.
#pragma unroll 1
    for (bool has_all = !is_split;; has_all = true) {
      merge_lanes(states, at);
      if (has_all) break;
      if (at.reduced == 0) publish(states, partials(group, split, at));
      if (!rendezvous.arrive(group, peeked, splits)) return;
      states = collect(group, at);
    }
    if (at.reduced == 0) finish(states, kept);
  }

 private:
  SINGE_FN u32 reduced_lanes() const { return near_lanes.divisor * far_lanes; }

  SINGE_FN ThreadCoordinates find_coordinates() const {
    u32 far = thread_index();
    const u32 near = near_lanes.take(far);
    const u32 kept = kept_lanes.take(far);
    return {near, kept, far, far * near_lanes.divisor + near, far < far_lanes};
  }

  template <bool kPacked>
  SINGE_FN Span span_of(Index slot, bool exists) const {
    if constexpr (!kPacked) {
      return {slot, exists};
    } else if constexpr (kWalk == kEven) {
      return {slot * kWidth, exists ? u32(kWidth) : 0};
    } else {
      Index column = slots_per_row.take(slot) * kWidth, row = slot;
      if constexpr (kWalk == kStriped) {
        row = rows.take(slot);
        column += slot * slots_per_row.divisor * kWidth;
        exists &= column < row_length;
      }
      return {row * row_length + column,
              exists ? u32(smaller<Index>(row_length - column, kWidth)) : 0};
    }
  }

  SINGE_FN States fresh_states() const {
    States states;
#pragma unroll
    for (State& state : states.lane) state = combiner.start();
    return states;
  }

  SINGE_FN States accumulate(const Span (&kept)[kOwned], const ThreadCoordinates& at,
                             u32 split) const {
    States states = fresh_states();
    const Index begin = split * slots_per_split;
    const Index end = smaller(begin + slots_per_split, reduced_slots);
#pragma unroll 1
    for (Index slot = begin + at.reduced; slot < end; slot += kUnroll * reduced_lanes()) {
      Span reduced[kUnroll];
      Fetched fetched[kOwned][kUnroll] = {};
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const Index own = slot + u * reduced_lanes();
        reduced[u] = span_of<kAlong == kReduced>(own, u == 0 || own < end);
#pragma unroll
        for (int o = 0; o < kOwned; ++o) fetch(kept[o], reduced[u], fetched[o][u]);
      }
#pragma unroll
      for (int o = 0; o < kOwned; ++o) absorb(&states.lane[o * kKeptWidth], reduced, fetched[o]);
    }
    return states;
  }

  SINGE_FN void fetch(const Span& kept, const Span& reduced, Fetched& fetched) const {
    const Span& packed = kAlong == kKept ? kept : reduced;
    const Span& other = kAlong == kKept ? reduced : kept;
    const bool exists = packed.count > 0 && other.count > 0;
    const u32 count = !exists ? 0 : kWalk == kEven ? kWidth : packed.count;
    const Cell cell = {packed.first, other.first};
    (In::template fetch<false>(cell, count, fetched), ...);
  }

  SINGE_FN void absorb(State* states, const Span (&reduced)[kUnroll],
                       const Fetched (&fetched)[kUnroll]) const {
    Lanes<Value, kUnroll * kReducedWidth> batches[kKeptWidth];
    Places<kUnroll> places = {{}, this->position_of.dims[0].jump};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const Lanes<Value, kWidth> values = evaluate(In::resolve(fetched[u])...);
      places.first[u] = this->position_of(reduced[u].first);
#pragma unroll
      for (u32 k = 0; k < kWidth; ++k) {
        const u32 step = k % kReducedWidth;
        const bool exists = (kWalk == kEven ? 0 : step) < reduced[u].count;
        batches[k / kReducedWidth].lane[u * kReducedWidth + step] =
            exists ? values[k] : Combiner::neutral();
      }
    }
#pragma unroll
    for (int k = 0; k < kKeptWidth; ++k) {
      states[k] = combiner.absorb(states[k], batches[k], places);
    }
  }

  template <class... Values>
  static SINGE_FN Lanes<Value, kWidth> evaluate(const Values&... inputs) {
    Lanes<Value, kWidth> values;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) Prologue::run(inputs[k]..., values.lane[k]);
    return values;
  }

  // Leaves the states of all reduced lanes in lane 0.
  SINGE_FN void merge_lanes(States& states, const ThreadCoordinates& at) const {
#pragma unroll 1
    for (u32 mask = near_lanes.divisor / 2; mask > 0; mask /= 2) {
#pragma unroll
      for (State& state : states.lane) state = combiner.merge(state, exchange(state, mask));
    }
    const u32 far_step = near_lanes.divisor * kept_lanes.divisor;
    const auto cell = [](int s, u32 thread) { return (s * kThreads + thread) * sizeof(State); };
    // A lane writes its cell once, as it leaves, so one barrier a round is enough.
#pragma unroll 1
    for (u32 lanes = far_lanes; lanes > 1;) {
      const u32 staying = (lanes + 1) / 2;
      if (at.far >= staying && at.far < lanes) {
#pragma unroll
        for (int s = 0; s < kStates; ++s) write_shared(cell(s, thread_index()), states[s]);
      }
      sync_block();
      if (at.far + staying < lanes) {
#pragma unroll
        for (int s = 0; s < kStates; ++s) {
          const State other = read_shared<State>(cell(s, thread_index() + staying * far_step));
          states.lane[s] = combiner.merge(states[s], other);
        }
      }
      lanes = staying;
    }
  }

  // The partial states follow the counters, as [group][split][state][kept lane].
  SINGE_FN State* partials(u32 group, u32 split, const ThreadCoordinates& at) const {
    State* first = reinterpret_cast<State*>(rendezvous.workspace + (groups.divisor + 1) / 2 * 2);
    return first + (group * splits + split) * kStates * kept_lanes.divisor + at.kept;
  }

  SINGE_FN void publish(const States& states, State* to) const {
#pragma unroll
    for (int s = 0; s < kStates; ++s) store(to + s * kept_lanes.divisor, states[s]);
  }

  SINGE_FN States collect(u32 group, const ThreadCoordinates& at) const {
    States states = fresh_states();
#pragma unroll(kStates > 2 ? 2 : 4)
    for (u32 split = at.reduced; at.present && split < splits; split += reduced_lanes()) {
      const State* from = partials(group, split, at);
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        states.lane[s] = combiner.merge(states[s], load(from + s * kept_lanes.divisor));
      }
    }
    return states;
  }

  SINGE_FN void finish(const States& states, const Span (&kept)[kOwned]) const {
#pragma unroll
    for (int o = 0; o < kOwned; ++o) {
      typename Out::template Result<kKeptWidth> result;
#pragma unroll
      for (int k = 0; k < kKeptWidth; ++k) {
        Epilogue::run(combiner.finish(states[o * kKeptWidth + k]), result.lane[k]);
      }
      if (kept[o].count > 0) Out::write(kept[o].first, result, kept[o].count);
    }
  }
};

}  // namespace singe
