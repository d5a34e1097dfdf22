// How a reduction's work is divided among threads and blocks.
#pragma once

#include "plan/problem.h"

namespace singe {

// A reduction only reads, and runs at half occupancy, so each thread keeps more loads in flight.
inline constexpr int kBytesInFlight = 64;

// The problem as a matrix of kept by reduced slots, with packs along the side of the fastest dim.
struct Matrix {
  bool along_reduced;
  bool interleaved;  // in memory, the other side comes right after a row
  // Another large input may have another fastest dim. That is on the other side if
  // `transposed_across`. Or else it is `striped_dim`: rows then go by in its order, `slots_per_row`
  // of each at a time.
  bool transposed_across;
  int striped_dim = 0;
  bool is_small;  // the GPU can load all of it at once, so its time goes into waiting and merging
  int width, pack_bytes;
  int64_t rows, row_length, slots_per_row;
  int64_t leading_slots;  // that come, in memory, before the first step along the other side
  int64_t kept = 1, reduced = 1;  // elements
  int64_t kept_slots, reduced_slots;

  Matrix(const Problem& problem, const Operand& leader, int widest, int state_bytes,
         int64_t resident);
};

// How a block's threads spread over the matrix; see `ReduceShape`.
struct ThreadLayout {
  int64_t near = 1, kept = 1, far = 1;
  int threads, owned = 1, unroll = 1;
  int64_t groups = 1, rounds = 1;

  int64_t reduced() const { return near * far; }
};

struct ThreadBudget {
  int loads;        // of a thread in one round
  int state_bytes;  // for one kept slot
};

// `resident` is the number of threads that the GPU runs at once.
ThreadLayout choose_thread_layout(const Matrix& matrix, ThreadBudget budget, int64_t resident);

// How many blocks share each group of outputs: as many as can all run at once, or in two waves if
// one would leave much of the GPU idle for long.
int64_t choose_splits(const ThreadLayout& layout, int64_t resident);

}  // namespace singe
