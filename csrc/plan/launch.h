// The planner's answer: which kernel, on what grid, with which parameters.
#pragma once

#include <charconv>
#include <cstring>
#include <string>
#include <vector>

#include "plan/per_dim.h"
#include "program/program.h"

namespace singe {

// What the planner knows of a GPU.
struct Target {
  int architecture;  // 90 for sm_90
  int multiprocessors;
  int64_t l2_bytes;
  int threads_per_multiprocessor;

  // The threads that run at once, if registers allow.
  int64_t resident_threads() const { return int64_t(multiprocessors) * threads_per_multiprocessor; }
  // The most blocks that a cluster is sure to hold.
  int cluster_blocks() const { return architecture >= 90 ? 8 : 1; }
};

inline constexpr int kPackBytes = 16;
inline constexpr int kSector = 32;  // the least that L2 reads or writes, in bytes
inline constexpr int kLineBytes = 128;
inline constexpr int kWarpSize = 32;
inline constexpr int kMaxSharedBytes = 48 << 10;
inline constexpr size_t kMaxParameterBytes = 32764;

// The bindings of the two fields of kernels/rendezvous.cuh, which whoever runs a launch fills in.
inline constexpr int kRendezvousSlot = 0;
inline constexpr int kMaxSplits = 0xfff;

// A launch is written as the kernel's type and the bytes of its fields, side by side. The generated
// source asserts that the two have the same size.
struct Launch {
  // A program that the kernel runs, and the name by which `variant` refers to it.
  struct Part {
    std::string_view name;
    const Program* program;
    bool by_rows = false;
  };

  Launch(std::string_view family, const Program& program, bool wide_index)
      : family(family), program(&program), parts{{"Program", &program}}, wide_index(wide_index) {
    variant.reserve(384);
    parameters.reserve(512);
  }

  std::string_view family;  // its header in kernels/
  const Program* program;   // all that it computes
  std::vector<Part> parts;
  bool wide_index;
  std::string variant;  // a C++ type, which holds structure and never a size
  std::string parameters;

  int64_t blocks = 0;
  int threads = 256;
  int most_threads = 0;  // if set, one kernel serves blocks of any size up to this
  int cluster_blocks = 1;
  int shared_bytes = 0;
  int resident_blocks = 0;  // if set, the compiler must fit this many on a multiprocessor
  int width = 1;            // the elements of a pack
  int pack_bytes = 0;
  int64_t workspace_bytes = 0;
  bool accumulates = false;  // it combines many elements into one

  // A word of the parameters, to which a binding is added.
  struct Relocation {
    int offset, slot;
  };
  std::vector<Relocation> relocations;

  int compiled_threads() const { return most_threads ? most_threads : threads; }

  size_t host_bytes() const {
    return sizeof *this + variant.capacity() + parameters.capacity() +
           relocations.capacity() * sizeof(Relocation);
  }

  template <class... Parts>
  void spell(const Parts&... parts) {
    (spell_one(parts), ...);
  }

  // A `List` of the types that `add(slot)` spells.
  template <class Add>
  void spell_list(int count, Add add) {
    spell("List<");
    for (int slot = 0; slot < count; ++slot) spell(slot > 0 ? ", " : ""), add(slot);
    spell(">");
  }

  template <class T>
  void put(const T& field) {
    align(alignof(T));
    parameters.append(reinterpret_cast<const char*>(&field), sizeof field);
  }
  void align(size_t bytes) { parameters.append(-parameters.size() % bytes, '\0'); }
  void put_bound(int slot, uint64_t addend = 0);
  void put_bound_pair(int slot, uint64_t addend = 0) {
    put_bound(slot, addend), put_bound(slot + 1);
  }

  // Fields of type Index, or of type u32 if `narrow`.
  void put_index(int64_t value, bool narrow = false);
  void put_divider(int64_t divisor, bool narrow = false);
  void put_offsets(const Dims& sizes, const Dims& strides, bool narrow = false);

 private:
  void spell_one(std::string_view text) { variant += text; }
  void spell_one(int number) {
    char digits[12];
    variant.append(digits, std::to_chars(digits, std::end(digits), number).ptr);
  }
};

// Throws Refusal if no GPU could run it.
void add_launch(Launch launch, std::vector<Launch>& launches);

// The CUDA source of a launch's kernel, which is named `kernel_name(launch)`.
std::string kernel_source(const Launch& launch);
std::string kernel_name(const Launch& launch);

}  // namespace singe
