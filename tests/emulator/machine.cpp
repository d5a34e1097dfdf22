// Runs a kernel on the host: clusters in turn, and the threads of a cluster as fibers.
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
  int64_t ranges, threads;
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

// A word on its way to a block.
struct Transfer {
  unsigned offset, barrier;
  uint64_t word;
};

struct Block {
  std::vector<Barrier> barriers;  // of each warp, then of the block
  std::vector<unsigned char> shared, shared_written;
  std::vector<Transfer> incoming;
};

struct Machine {
  const Launch* launch;
  void (*kernel)(const void*);
  std::vector<Thread> threads;  // of the cluster
  std::vector<Block> blocks;
  Barrier cluster_barrier;
  ucontext_t scheduler;
  unsigned block_size, cluster, thread;
  uint64_t progress = 0;
  std::string fault;
} machine;

Thread& self() { return machine.threads[machine.thread]; }
Block& own_block() { return machine.blocks[machine.thread / machine.block_size]; }
void yield() { swapcontext(&self().context, &machine.scheduler); }

void require(bool condition, const char* what) {
  if (condition) return;
  machine.fault = std::string(what) + " by thread " + std::to_string(emulated_thread()) +
                  " of block " + std::to_string(emulated_block());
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
  require(uint64_t(offset) + bytes <= own_block().shared.size(), "an access past shared memory");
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

const unsigned* wait_at(Barrier& barrier, unsigned size, unsigned word) {
  const unsigned round = barrier.round;
  std::vector<unsigned>& words = barrier.words[round % 2];
  words.resize(size);
  words[machine.thread % size] = word;
  ++machine.progress;
  if (++barrier.arrived == size) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round) yield();
  return words.data();
}

void run_cluster() {
  const unsigned count = machine.threads.size();
  const std::vector<unsigned char> blank(machine.launch->shared_bytes);
  std::ranges::fill(
      machine.blocks,
      Block{std::vector<Barrier>(machine.block_size / kWarpSize + 1), blank, blank, {}});
  machine.cluster_barrier = {};
  std::ranges::for_each(machine.threads, start);
  while (!std::ranges::all_of(machine.threads, &Thread::done)) {
    const uint64_t before = machine.progress;
    for (unsigned turn = 0; turn < count && machine.fault.empty(); ++turn) {
      // Both orders are used, so that a missing barrier shows whichever way it points.
      machine.thread = machine.cluster % 2 ? count - 1 - turn : turn;
      if (!self().done) swapcontext(&machine.scheduler, &self().context);
    }
    if (machine.fault.empty() && machine.progress == before)
      machine.fault = "a barrier that not all reach";
    if (!machine.fault.empty()) return;
  }
  for (const Block& block : machine.blocks) {
    if (!block.incoming.empty()) machine.fault = "a block that ends before all its words arrive";
  }
}

}  // namespace

extern "C" {

// Returns the first fault, or an empty string.
const char* emulated_launch(void (*kernel)(const void*), const Launch* launch,
                            unsigned most_threads, unsigned cluster_blocks) {
  const unsigned threads = launch->threads;
  if (threads > most_threads) return "a block beyond the launch bounds";
  machine.launch = launch;
  machine.kernel = kernel;
  machine.fault =
      launch->blocks % cluster_blocks ? "a grid that is no whole number of clusters" : "";
  machine.block_size = threads;
  machine.blocks.resize(cluster_blocks);
  machine.threads.resize(threads * cluster_blocks);
  for (Thread& thread : machine.threads) getcontext(&thread.context);
  // Odd clusters first: nothing may rely on the order.
  const int64_t clusters = launch->blocks / cluster_blocks;
  for (const int64_t first : {1, 0}) {
    for (int64_t cluster = first; cluster < clusters && machine.fault.empty(); cluster += 2) {
      machine.cluster = cluster;
      run_cluster();
    }
  }
  return machine.fault.c_str();
}

// UBSan calls this before it prints the details.
void __ubsan_on_report() { machine.fault = "undefined behaviour (see stderr)"; }

unsigned emulated_thread() { return machine.thread % machine.block_size; }
unsigned emulated_block() {
  return machine.cluster * machine.blocks.size() + machine.thread / machine.block_size;
}
void emulated_wait_for_previous_kernel() { self().may_touch_memory = true; }

void emulated_fail_assertion(const char* condition) {
  require(false, (std::string("assertion `") + condition + "` failed").c_str());
}

const unsigned* emulated_exchange(unsigned word, bool whole_block) {
  std::vector<Barrier>& barriers = own_block().barriers;
  return whole_block ? wait_at(barriers.back(), machine.block_size, word)
                     : wait_at(barriers[emulated_thread() / kWarpSize], kWarpSize, word);
}

void emulated_sync_cluster() { wait_at(machine.cluster_barrier, machine.threads.size(), 0); }

void emulated_send(unsigned block, unsigned offset, unsigned long long word, unsigned barrier) {
  check_shared(barrier, sizeof word);
  require(block < machine.blocks.size() && machine.blocks[block].shared_written[barrier],
          "a word for a barrier that expects none");
  machine.blocks[block].incoming.push_back({offset, barrier, word});
  ++machine.progress;
}

// A barrier's word is the number of bytes that it still expects.
void emulated_receive(unsigned barrier) {
  for (uint64_t expected;; yield()) {
    emulated_load_shared(&expected, barrier, sizeof expected);
    std::erase_if(own_block().incoming, [&](const Transfer& transfer) {
      if (transfer.barrier != barrier) return false;
      emulated_store_shared(transfer.offset, &transfer.word, sizeof transfer.word);
      expected -= sizeof transfer.word, ++machine.progress;
      return true;
    });
    emulated_store_shared(barrier, &expected, sizeof expected);
    if (expected == 0) return;
  }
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
  require(!std::memchr(&own_block().shared_written[offset], 0, bytes),
          "a load of unwritten shared memory");
  std::memcpy(to, &own_block().shared[offset], bytes);
}

void emulated_store_shared(unsigned offset, const void* from, unsigned bytes) {
  check_shared(offset, bytes);
  std::memcpy(&own_block().shared[offset], from, bytes);
  std::memset(&own_block().shared_written[offset], 1, bytes);
}

void emulated_stage(unsigned offset, const void* global) {
  self().stagings.push_back({offset, global});
}

void emulated_wait_for_staging() {
  for (const Staging& staging : self().stagings) {
    unsigned char granule[16] = {};
    emulated_load(granule, staging.from, sizeof granule, false);
    check_shared(staging.offset, sizeof granule);
    require(!own_block().shared_written[staging.offset], "a granule staged twice");
    emulated_store_shared(staging.offset, granule, sizeof granule);
  }
  self().stagings.clear();
}
}
