// Runs the driver and the kernel cache against mock.cpp, in the scenario that is named.
#include <sys/wait.h>
#include <unistd.h>

#include <cassert>
#include <chrono>
#include <cstdio>
#include <latch>
#include <map>
#include <thread>

#include "mock.h"
#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "runtime/kernel_cache.h"
#include "support/memo.h"

using namespace std::chrono_literals;

namespace {

std::atomic<bool> is_busy = false;
std::latch all_compiling(3);

// Long enough for another thread to act meanwhile.
void linger() {
  is_busy = true;
  is_busy.notify_all();
  std::this_thread::sleep_for(50ms);
}

}  // namespace

// A slow compiler, and no disk.
namespace singe {

std::string compiler_identity(int architecture) { return std::to_string(architecture); }
std::optional<std::string> read_cached(const std::string&) { return std::nullopt; }
void write_cached(const std::string&, const std::string&) {}

std::string compile(const std::string& source, int) {
  linger();
  if (source.starts_with("meeting")) all_compiling.arrive_and_wait();
  if (source == "faulty") throw std::runtime_error(source);
  return source;
}

}  // namespace singe

namespace {

using mock::driver;
using mock::thread;
using singe::Kernel;

int stream, parameter;

const mock::Launch& launch(int device = 0, const std::string& identity = "kernel") {
  const singe::Gpu& gpu = singe::gpu_at(device);
  Kernel& kernel = Kernel::find(identity + std::to_string(gpu.architecture));
  if (!kernel.is_loaded()) kernel.load(gpu, "source", "name");
  singe::launch_kernel(gpu, kernel.handle(), {0x7fffffff, 256, 48 << 10}, &stream, &parameter);
  return thread.last_launch;
}

bool launch_fails_with(std::string_view text) {
  try {
    launch();
  } catch (const std::runtime_error& error) {
    return std::string_view(error.what()).find(text) != std::string_view::npos;
  }
  return false;
}

// Forks while another thread lingers in `work`. The child must be able to do the same work.
void fork_during(void (*work)()) {
  const std::jthread other(work);
  is_busy.wait(false);
  const pid_t child = fork();
  if (child == 0) {
    alarm(5);
    work();
    _exit(0);
  }
  int status;
  assert(waitpid(child, &status, 0) == child && status == 0);
}

void a_launch_arrives_whole() {
  const mock::Launch& made = launch();
  assert(made.blocks == 0x7fffffff && made.threads == 256 && made.shared_bytes == 48 << 10);
  assert(made.stream == &stream && made.parameter == &parameter);
}

void a_thread_without_a_context_borrows_the_primary_one() {
  assert(launch().context == &driver.primary[0]);
  assert(thread.contexts.empty());
}

void another_device_stays_current() {
  thread.contexts = {&driver.primary[0]};
  for (const int device : {1, 0, 1}) {
    assert(launch(device).context == &driver.primary[device]);
    assert(thread.contexts.size() == 1 && thread.contexts[0] == &driver.primary[0]);
  }
}

void a_foreign_context_on_the_device_is_used() {
  const mock::Context foreign = {0};
  thread.contexts = {&foreign};
  assert(launch().context == &foreign);
}

void a_first_use_leaves_a_capture_intact() {
  driver.is_capturing = true;
  launch();
  assert(!driver.capture_is_broken && thread.capture_mode == mock::kGlobal);
}

void a_failed_load_leaves_nothing_and_is_tried_again() {
  driver.load_result = 2;
  assert(launch_fails_with("loading a kernel: mock error (2)"));
  assert(driver.libraries == 0 && thread.contexts.empty() && thread.capture_mode == mock::kGlobal);
  driver.load_result = 0;
  launch();
  assert(driver.libraries == 1 && singe::kernel_counts().compiled == 1);
}

void a_sticky_error_is_raised_by_each_launch() {
  driver.launch_result = 700;
  for (int turn = 0; turn < 2; ++turn) assert(launch_fails_with("(700)"));
  assert(thread.contexts.empty());
}

void launches_overlap_from_sm_90_on() {
  driver.architectures[1] = 89;
  assert(launch(0).overlaps && !launch(1).overlaps);
  assert(driver.libraries == 2);
}

void launches_do_not_overlap_where_graphs_could_not_hold_them() {
  driver.version = 12020;
  assert(!launch().overlaps);
}

void a_driver_without_large_parameters_is_named() {
  driver.version = 12000;
  driver.launch_result = 801;
  assert(launch_fails_with("needs driver 530"));
}

void a_gpu_before_volta_is_refused() {
  driver.architectures[0] = 61;
  driver.architectures[1] = 70;
  assert(launch_fails_with("sm_70 or later, but cuda:0 is sm_61"));
  launch(1);
}

void threads_and_identities_share_the_module_of_a_source() {
  std::vector<std::jthread> threads;
  for (int n = 0; n < 8; ++n) threads.emplace_back([n] { launch(0, std::to_string(n / 2)); });
  threads.clear();
  assert(driver.libraries == 1 && singe::kernel_counts().compiled == 1);
}

void sources_compile_side_by_side() {
  singe::compile_ahead({"meeting 1", "meeting 2", "meeting 3"}, 90);
  assert(singe::kernel_counts().compiled == 3);
}

void an_error_of_one_of_several_compiles_is_raised() {
  try {
    singe::compile_ahead({"a", "faulty", "z"}, 90);
    assert(false);
  } catch (const std::runtime_error& error) {
    assert(error.what() == std::string("faulty") && singe::kernel_counts().compiled == 2);
  }
}

void a_child_can_build_the_kernel_that_was_compiling() {
  fork_during([] { singe::compile_ahead({"source"}, 90); });
}

struct SlowKey {
  pid_t process;

  // It is never among the recent entries, so that each lookup takes the lock.
  bool operator==(const SlowKey&) const { return false; }
  bool operator<(const SlowKey& other) const {
    linger();
    return process < other.process;
  }
};

void a_child_can_add_to_a_memo_that_was_being_read() {
  static singe::Memo<SlowKey, int> memo;
  memo.get(SlowKey{getpid()}, [] { return 0; });
  is_busy = false;
  fork_during([] { memo.get(SlowKey{getpid()}, [] { return 0; }); });
}

void a_launch_works_while_the_process_exits() {
  // It runs after the destructors of all statics that are made later.
  std::atexit([] {
    std::jthread([] { launch(0, "late"); }).join();
    assert(driver.libraries == 1);
  });
  std::jthread([] { launch(); }).join();
}

#define SCENARIO(name) {#name, name}

const std::map<std::string_view, void (*)()> kScenarios = {
    SCENARIO(a_launch_arrives_whole),
    SCENARIO(a_thread_without_a_context_borrows_the_primary_one),
    SCENARIO(another_device_stays_current),
    SCENARIO(a_foreign_context_on_the_device_is_used),
    SCENARIO(a_first_use_leaves_a_capture_intact),
    SCENARIO(a_failed_load_leaves_nothing_and_is_tried_again),
    SCENARIO(a_sticky_error_is_raised_by_each_launch),
    SCENARIO(launches_overlap_from_sm_90_on),
    SCENARIO(launches_do_not_overlap_where_graphs_could_not_hold_them),
    SCENARIO(a_driver_without_large_parameters_is_named),
    SCENARIO(a_gpu_before_volta_is_refused),
    SCENARIO(threads_and_identities_share_the_module_of_a_source),
    SCENARIO(sources_compile_side_by_side),
    SCENARIO(an_error_of_one_of_several_compiles_is_raised),
    SCENARIO(a_child_can_build_the_kernel_that_was_compiling),
    SCENARIO(a_child_can_add_to_a_memo_that_was_being_read),
    SCENARIO(a_launch_works_while_the_process_exits),
};

}  // namespace

int main(int, char** arguments) { kScenarios.at(arguments[1])(); }
