// Runs a kernel on the host: blocks in turn, and the threads of a block as fibers.
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

namespace {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 256 << 10;

// As csrc/backend/emulator_hook.cpp describes it.
struct Launch {
  const char* source;
  const void* parameters;
  int64_t blocks, shared_bytes;
  const uintptr_t* bounds;
  int64_t ranges;
};

struct Staging {
  unsigned offset;
  const void* from;
};

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool done, may_touch_memory;
  std::vector<Staging> stagings;
};

// Two sets of words, since a thread may reach the next round before another has read this one.
struct Barrier {
  unsigned arrived = 0, round = 0;
  std::vector<unsigned> words[2];
};

struct Machine {
  const Launch* launch;
  void (*kernel)(const void*);
  std::vector<Thread> threads;
  std::vector<Barrier> barriers;  // of each warp, then of the block
  std::vector<unsigned char> shared, shared_written;
  ucontext_t scheduler;
  unsigned block, thread;
  uint64_t progress = 0;
  std::string fault;
} machine;

Thread& self() { return machine.threads[machine.thread]; }
void yield() { swapcontext(&self().context, &machine.scheduler); }

void require(bool condition, const char* what) {
  if (condition) return;
  machine.fault = std::string(what) + " by thread " + std::to_string(machine.thread) +
                  " of block " + std::to_string(machine.block);
  yield();  // never to be resumed
}

// A load may start below its tensor, within the aligned 16 bytes that any allocation owns.
void check_global(const void* pointer, unsigned bytes, bool loads, bool is_constant = false) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  require(is_constant || self().may_touch_memory,
          "an access before the previous kernel has finished");
  require(address % bytes == 0, "a misaligned access to global memory");
  for (int64_t range = 0; range < machine.launch->ranges; ++range) {
    const uintptr_t* bounds = machine.launch->bounds + 2 * range;
    if (address >= (loads ? bounds[0] / 16 * 16 : bounds[0]) && address + bytes <= bounds[1])
      return;
  }
  require(false, loads ? "a load out of bounds" : "a store out of bounds");
}

void check_shared(unsigned offset, unsigned bytes) {
  require(offset % bytes == 0, "a misaligned access to shared memory");
  require(uint64_t(offset) + bytes <= machine.shared.size(), "an access past shared memory");
}

void thread_main() {
  machine.kernel(machine.launch->parameters);
  self().done = true;
  ++machine.progress;
}

void start(Thread& thread) {
  thread.done = thread.may_touch_memory = false;
  thread.stagings.clear();
  thread.context.uc_stack = {thread.stack.get(), 0, kStackBytes};
  thread.context.uc_link = &machine.scheduler;
  makecontext(&thread.context, thread_main, 0);
}

void run_block() {
  const unsigned count = machine.threads.size();
  machine.shared_written.assign(machine.shared.size(), false);
  machine.barriers.assign(count / kWarpSize + 1, {});
  std::ranges::for_each(machine.threads, start);
  while (!std::ranges::all_of(machine.threads, &Thread::done)) {
    const uint64_t before = machine.progress;
    for (unsigned turn = 0; turn < count && machine.fault.empty(); ++turn) {
      // Both orders are used, so that a missing barrier shows whichever way it points.
      machine.thread = machine.block % 2 ? count - 1 - turn : turn;
      if (!self().done) swapcontext(&machine.scheduler, &self().context);
    }
    if (machine.fault.empty() && machine.progress == before)
      machine.fault = "a barrier that not all reach";
    if (!machine.fault.empty()) return;
  }
}

}  // namespace

extern "C" {

// Returns the first fault, or an empty string.
const char* emulated_launch(void (*kernel)(const void*), unsigned threads, const Launch* launch) {
  machine.launch = launch;
  machine.kernel = kernel;
  machine.fault.clear();
  machine.shared.resize(launch->shared_bytes);
  machine.threads.resize(threads);
  for (Thread& thread : machine.threads) getcontext(&thread.context);
  // Odd blocks first: nothing may rely on the order.
  for (const int64_t first : {1, 0}) {
    for (int64_t block = first; block < launch->blocks && machine.fault.empty(); block += 2) {
      machine.block = block;
      run_block();
    }
  }
  return machine.fault.c_str();
}

// UBSan calls this before it prints the details.
void __ubsan_on_report() { machine.fault = "undefined behaviour (see stderr)"; }

unsigned emulated_thread() { return machine.thread; }
unsigned emulated_block() { return machine.block; }
void emulated_wait_for_previous_kernel() { self().may_touch_memory = true; }

void emulated_fail_assertion(const char* condition) {
  require(false, (std::string("assertion `") + condition + "` failed").c_str());
}

const unsigned* emulated_exchange(unsigned word, bool whole_block) {
  Barrier& barrier =
      whole_block ? machine.barriers.back() : machine.barriers[machine.thread / kWarpSize];
  const unsigned size = whole_block ? machine.threads.size() : kWarpSize, round = barrier.round;
  std::vector<unsigned>& words = barrier.words[round % 2];
  words.resize(size);
  words[machine.thread % size] = word;
  ++machine.progress;
  if (++barrier.arrived == size) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round) yield();
  return words.data();
}

void emulated_load(void* to, const void* global, unsigned bytes, bool is_constant) {
  check_global(global, bytes, true, is_constant);
  std::memcpy(to, global, bytes);
}

void emulated_store(void* global, const void* from, unsigned bytes) {
  check_global(global, bytes, false);
  std::memcpy(global, from, bytes);
}

void emulated_load_shared(void* to, unsigned offset, unsigned bytes) {
  check_shared(offset, bytes);
  require(!std::memchr(&machine.shared_written[offset], 0, bytes),
          "a load of unwritten shared memory");
  std::memcpy(to, &machine.shared[offset], bytes);
}

void emulated_store_shared(unsigned offset, const void* from, unsigned bytes) {
  check_shared(offset, bytes);
  std::memcpy(&machine.shared[offset], from, bytes);
  std::memset(&machine.shared_written[offset], 1, bytes);
}

void emulated_stage(unsigned offset, const void* global) {
  self().stagings.push_back({offset, global});
}

void emulated_wait_for_staging() {
  for (const Staging& staging : self().stagings) {
    unsigned char granule[16] = {};
    emulated_load(granule, staging.from, sizeof granule, false);
    check_shared(staging.offset, sizeof granule);
    require(!machine.shared_written[staging.offset], "a granule staged twice");
    emulated_store_shared(staging.offset, granule, sizeof granule);
  }
  self().stagings.clear();
}
}
