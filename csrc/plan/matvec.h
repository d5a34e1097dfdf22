#pragma once

#include <optional>

#include "plan/bindings.h"

namespace singe {

// Weight matrices times a few vectors. Dims are the last first: columns and rows, or columns and
// vectors.
struct Matvec {
  struct Matrix {
    int64_t rows;
    View weights;
    std::optional<View> bias;
  };

  // The matrices are stacks of `expert_count`, and `experts` lists which of them to use.
  struct Routing {
    View experts;
    int64_t entries, expert_count;
    bool has_own_vectors;  // each entry has `vector_count` of them, and does not share them
  };

  DType dtype;
  int64_t columns, vector_count;
  bool paired;  // the epilogue takes the products of two matrices, and not those of all in a row
  std::vector<Matrix> matrices;
  // The program that computes the vectors, or only copies them. It has no output operand.
  Problem prologue;
  // Over outputs and vectors. Numbers stand in for its first inputs, which are the products.
  Problem epilogue;
  std::optional<Routing> routing = std::nullopt;
};

inline constexpr int64_t kMostVectors = 16;
inline constexpr size_t kMostMatrices = 3;

// Whether each block should run a prologue for itself. Otherwise it is a launch of its own.
bool suits_prologue(const Program& prologue, int64_t vectors, int64_t columns);

void lift(Matvec& matvec, Bindings& bindings);
void plan(Matvec& matvec, const Target& target, std::vector<Launch>& launches);

}  // namespace singe
