// The reducing strategy: a prologue on each element, a combiner, and an epilogue on each result.
//
// The elements form a matrix of kept by reduced indices. Packs run along whichever of the two holds
// the fastest dim in memory, and the planner lays threads over both in memory order. Where outputs
// are few, several blocks share each one, and the last to finish merges their states in a fixed
// order: one launch, and the same bits every time.
//
// The prologue may have outputs of its own, so that a bias's gradient comes with the input's.
#pragma once

#include "both.cuh"
#include "deviations.cuh"
#include "gathered.cuh"
#include "matrix.cuh"
#include "rendezvous.cuh"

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
// with `kSplit` may `splits` be more than 1. `kStill` has the bit of each input that stands still
// along the reduced side. Those are loaded once, and what depends on them alone is computed once.
template <class Prologue, class Epilogue, class Combiner, Along kAlong, Walk kWalk, int kWidth,
          int kOwned, int kUnroll, bool kSplit, int kPositionRank, class Inputs, class Finished,
          class Mapped = List<>, u32 kStill = 0>
struct Reduce;

template <class Prologue, class Epilogue, class Combiner, Along kAlong, Walk kWalk, int kWidth,
          int kOwned, int kUnroll, bool kSplit, int kPositionRank, class... In, class... Out,
          class... Mapped, u32 kStill>
struct Reduce<Prologue, Epilogue, Combiner, kAlong, kWalk, kWidth, kOwned, kUnroll, kSplit,
              kPositionRank, List<In...>, List<Out...>, List<Mapped...>, kStill>
    : ReduceShape, Positions<kPositionRank>, In..., Out..., Mapped... {
  using Value = typename Combiner::Value;
  using State = typename Combiner::State;

  static constexpr int kKeptWidth = kAlong == kKept ? kWidth : 1;
  static constexpr int kReducedWidth = kWidth / kKeptWidth;
  static constexpr int kStates = kOwned * kKeptWidth;

  struct Fetched : In::Fetched... {};
  struct Written : Mapped::template Result<kWidth>... {};
  struct Finished : Out::template Result<kKeptWidth>... {};
  using States = Lanes<State, kStates>;

  // A state moves between threads in pieces of one instruction each.
  static constexpr u32 kPieceBytes = sizeof(State) % 16 == 0 ? 16 : sizeof(State) % 8 == 0 ? 8 : 4;
  static constexpr u32 kPieces = sizeof(State) / kPieceBytes;
  using Piece = Words<kPieceBytes>;
  using Pieces = Lanes<Piece, kPieces>;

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
      // Lanes that no split is left for hold nothing.
      const u32 busy = is_split && has_all ? splits : reduced_lanes();
      merge_lanes(states, at, smaller(far_lanes, near_lanes.quotient(busy - 1) + 1));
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
    Fetched still[kOwned] = {};
#pragma unroll
    for (int o = 0; o < kOwned; ++o) fetch<true>(kept[o], {0, kReducedWidth}, still[o]);
#pragma unroll 1
    for (Index slot = begin + at.reduced; slot < end; slot += kUnroll * reduced_lanes()) {
      Span reduced[kUnroll];
      Fetched fetched[kOwned][kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const Index own = slot + u * reduced_lanes();
        reduced[u] = span_of<kAlong == kReduced>(own, u == 0 || own < end);
#pragma unroll
        for (int o = 0; o < kOwned; ++o) {
          fetch<false>(kept[o], reduced[u], fetched[o][u] = still[o]);
        }
      }
#pragma unroll
      for (int o = 0; o < kOwned; ++o) {
        absorb(&states.lane[o * kKeptWidth], kept[o], reduced, fetched[o]);
      }
    }
    return states;
  }

  static SINGE_FN Cell cell_of(const Span& kept, const Span& reduced) {
    return kAlong == kKept ? Cell{kept.first, reduced.first} : Cell{reduced.first, kept.first};
  }

  static SINGE_FN u32 count_of(const Span& kept, const Span& reduced) {
    if (kept.count == 0 || reduced.count == 0) return 0;
    return kWalk == kEven ? kWidth : kAlong == kKept ? kept.count : reduced.count;
  }

  template <bool kOfStill>
  SINGE_FN void fetch(const Span& kept, const Span& reduced, Fetched& fetched) const {
    const Cell cell = cell_of(kept, reduced);
    const u32 count = count_of(kept, reduced);
    (void(bool(kStill & kSlotBit<In>) == kOfStill &&
          In::template fetch<false>(cell, count, fetched)),
     ...);
  }

  SINGE_FN void absorb(State* states, const Span& kept, const Span (&reduced)[kUnroll],
                       const Fetched (&fetched)[kUnroll]) const {
    Lanes<Value, kUnroll * kReducedWidth> batches[kKeptWidth];
    Places<kUnroll> places = {{}, this->position_of.dims[0].jump};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      Written written;
      const Lanes<Value, kWidth> values = evaluate(written, In::resolve(fetched[u])...);
      if (count_of(kept, reduced[u]) > 0)
        (Mapped::write(cell_of(kept, reduced[u]), result_of<Mapped, kWidth>(written)), ...);
      places.first[u] = this->position_of(reduced[u].first);
      places.counts[u] = reduced[u].count;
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

  template <class One, int kLanes, class All>
  static SINGE_FN typename One::template Result<kLanes>& result_of(All& all) {
    return all;
  }

  template <class... Values>
  static SINGE_FN Lanes<Value, kWidth> evaluate(Written& written, const Values&... inputs) {
    Lanes<Value, kWidth> values;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      unpack(values.lane[k], [&](auto&... combined) {
        Prologue::run(inputs[k]..., combined..., result_of<Mapped, kWidth>(written).lane[k]...);
      });
    }
    return values;
  }

  // The state of which `piece(p)` gives each piece.
  template <class PieceOf>
  static SINGE_FN State assembled(PieceOf piece) {
    Pieces pieces;
#pragma unroll
    for (u32 p = 0; p < kPieces; ++p) pieces.lane[p] = piece(p);
    return bit_cast<State>(pieces);
  }

  // Numbered through all of a thread's states.
  static SINGE_FN Piece piece_of(const States& states, u32 p) {
    return bit_cast<Pieces>(states[p / kPieces])[p % kPieces];
  }

  // Leaves the states of all near lanes and the first `lanes` far ones in lane 0.
  SINGE_FN void merge_lanes(States& states, const ThreadCoordinates& at, u32 lanes) const {
#pragma unroll 1
    for (u32 mask = near_lanes.divisor / 2; mask > 0; mask /= 2) {
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        const auto piece = [&](u32 p) { return exchange(piece_of(states, s * kPieces + p), mask); };
        states.lane[s] = combiner.merge(states[s], assembled(piece));
      }
    }
    const u32 far_step = near_lanes.divisor * kept_lanes.divisor;
    const auto cell = [](u32 p, u32 thread) { return (p * kThreads + thread) * kPieceBytes; };
    // A lane writes its cell once, as it leaves, so one barrier a round is enough.
#pragma unroll 1
    while (lanes > 1) {
      const u32 staying = (lanes + 1) / 2;
      if (at.far >= staying && at.far < lanes) {
#pragma unroll
        for (u32 p = 0; p < kStates * kPieces; ++p) {
          write_shared(cell(p, thread_index()), piece_of(states, p));
        }
      }
      sync_block();
      if (at.far + staying < lanes) {
#pragma unroll
        for (int s = 0; s < kStates; ++s) {
          const auto piece = [&](u32 p) {
            return read_shared<Piece>(cell(s * kPieces + p, thread_index() + staying * far_step));
          };
          states.lane[s] = combiner.merge(states[s], assembled(piece));
        }
      }
      lanes = staying;
    }
  }

  // The partial states follow the counters, as [group][split][piece][kept lane].
  SINGE_FN Piece* partials(u32 group, u32 split, const ThreadCoordinates& at) const {
    Piece* first = reinterpret_cast<Piece*>(rendezvous.workspace + (groups.divisor + 1) / 2 * 2);
    return first + (group * splits + split) * kStates * kPieces * kept_lanes.divisor + at.kept;
  }

  SINGE_FN void publish(const States& states, Piece* to) const {
#pragma unroll
    for (u32 p = 0; p < kStates * kPieces; ++p) {
      store(to + p * kept_lanes.divisor, piece_of(states, p));
    }
  }

  // Every other block is done, so each wait for memory adds to the kernel's time in full.
  SINGE_FN States collect(u32 group, const ThreadCoordinates& at) const {
    constexpr u32 kBatch = sizeof(States) > 64 ? 1 : sizeof(States) > 16 ? 128 / sizeof(States) : 8;
    return kBatch > 1 && splits > 2 * reduced_lanes() ? collect_by<kBatch>(group, at)
                                                      : collect_by<1>(group, at);
  }

  template <u32 kBatch>
  SINGE_FN States collect_by(u32 group, const ThreadCoordinates& at) const {
    States states = fresh_states();
#pragma unroll 1
    for (u32 first = at.reduced; at.present && first < splits; first += kBatch * reduced_lanes()) {
      States parts[kBatch];
#pragma unroll
      for (u32 b = 0; b < kBatch; ++b) {
        const u32 split = first + b * reduced_lanes();
        const Piece* from = partials(group, smaller(split, splits - 1), at);
#pragma unroll
        for (int s = 0; s < kStates; ++s) {
          parts[b].lane[s] =
              assembled([&](u32 p) { return load(from + (s * kPieces + p) * kept_lanes.divisor); });
        }
      }
#pragma unroll
      for (u32 b = 0; b < kBatch; ++b) {
        const bool exists = b == 0 || first + b * reduced_lanes() < splits;
#pragma unroll
        for (int s = 0; s < kStates; ++s) {
          states.lane[s] = combiner.merge(states[s], exists ? parts[b][s] : combiner.start());
        }
      }
    }
    return states;
  }

  SINGE_FN void finish(const States& states, const Span (&kept)[kOwned]) const {
#pragma unroll
    for (int o = 0; o < kOwned; ++o) {
      Finished finished;
#pragma unroll
      for (int k = 0; k < kKeptWidth; ++k) {
        auto combined = combiner.finish(states[o * kKeptWidth + k]);
        unpack(combined, [&](auto&... values) {
          Epilogue::run(values..., result_of<Out, kKeptWidth>(finished).lane[k]...);
        });
      }
      if (kept[o].count > 0)
        (Out::write(kept[o].first, result_of<Out, kKeptWidth>(finished), kept[o].count), ...);
    }
  }
};

}  // namespace singe
