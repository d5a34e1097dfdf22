// How an operand lies along a walk of the problem in flat order, and how a kernel is told so.
// These are the host halves of kernels/operand.cuh and of the layouts.
#pragma once

#include "plan/launch.h"
#include "plan/problem.h"

namespace singe {

enum class Access : uint8_t { kAligned, kResident, kWindow, kBroadcast, kTwoRows, kScattered };
enum class Walk : uint8_t { kEven, kRagged, kShifted, kStriped };

std::string_view name_of(Access access);
std::string_view name_of(Walk walk);

// The runs of evenly spaced elements that an operand offers. The masks are in elements, and are the
// bitwise or of many numbers: a power of two divides all of them if it divides the mask.
struct Runs {
  int64_t stride;       // within a run
  int64_t length;       // of a typical run
  uint64_t starts;      // the addresses that the flat indices 0, width, 2 * width ... fall behind
  uint64_t boundaries;  // the flat indices at which a run ends

  bool aligned(int width) const { return stride == 1 && starts % width == 0; }
  bool splits_no_pack(int width) const { return boundaries % width == 0; }
};

Runs runs_of(const Problem& problem, const Operand& operand);

// The best way to read packs that lie within runs. `on_grid`: they are whole, and their flat
// indices are multiples of the width.
Access access_for(const Operand& operand, const Runs& runs, int width, bool on_grid);

// Whether the packs of one strided operand are aligned wherever those of another are.
bool is_congruent(const Operand& a, const Operand& b, int width);

// The widest pack for which `operands` and the program fit in registers and compile quickly.
// Given the length of the first dim, an operand that stands still along it does not narrow the
// pack.
int widest_pack(const Program& program, std::span<const Operand> operands, int64_t length = 1);

// The bytes that a pack of each input takes from memory. Those that L2 serves count only if there
// are no others.
int bytes_loaded(const Problem& problem, int width);

// Lists the inputs, or the outputs, each with its entry of `access`. Under a reduction or by rows,
// `packed_rank` is the number of dims on the packed side of the matrix. With `is_general`, a layout
// gets spare dims and searches, so that one kernel serves more sizes, such as a batch of 1.
void add_inputs(Launch& launch, const Problem& problem, std::span<const Access> access,
                int packed_rank = 0, bool is_general = false);
void add_outputs(Launch& launch, const Problem& problem, std::span<const Access> access,
                 int packed_rank = 0);
void add_input(Launch& launch, const Problem& problem, int slot, Access access, int packed_rank = 0,
               bool is_general = false);
void add_output(Launch& launch, const Problem& problem, int slot, Access access,
                int packed_rank = 0);

// The dims of a view, with neighbours merged wherever this view alone allows it.
struct Merged {
  Merged() = default;
  Merged(const Problem& problem, const View& view);
  void append(int64_t size, int64_t stride);
  void extend_to(int rank);  // by dims of size 1

  Dims sizes, strides;
};

}  // namespace singe
