// What the emulated GPU offers a kernel. No system headers, so that kernels compile quickly.
#pragma once

extern "C" {

unsigned emulated_thread();
unsigned emulated_block();

// Waits for the warp or the block, and returns the word that each of its threads brought.
const unsigned* emulated_exchange(unsigned word, bool whole_block);

// These check bounds and alignment, and that shared memory is written before it is read.
void emulated_load(void* to, const void* global, unsigned bytes, bool is_constant);
void emulated_store(void* global, const void* from, unsigned bytes);
void emulated_load_shared(void* to, unsigned offset, unsigned bytes);
void emulated_store_shared(unsigned offset, const void* from, unsigned bytes);

// Among the blocks of a cluster. A word arrives only when its receiver waits for the barrier.
void emulated_sync_cluster();
void emulated_send(unsigned block, unsigned offset, unsigned long long word, unsigned barrier);
void emulated_receive(unsigned barrier);

// Copies 16 bytes. That happens only when the thread waits for it, as late as a GPU may do it.
void emulated_stage(unsigned offset, const void* global);
void emulated_wait_for_staging();

// Ends the launch with a fault.
void emulated_fail_assertion(const char* condition);

// Global memory may be touched only after this, unless it is constant.
void emulated_wait_for_previous_kernel();
}
