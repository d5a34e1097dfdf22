"""What singe keeps stays bounded, and what it allocates comes from torch's current allocator."""

import subprocess

import pytest
import torch

import singe_ops
from singe_ops import _native
from tests.support.heap import malloc_bytes
from tests.support.processes import run_python


def test_the_plans_of_long_concats_are_not_all_kept():
    pieces = [torch.empty(3, device="meta") for _ in range(4000)]
    torch.ops._singe.begin_plan(90, 132, 50 << 20, 2048)
    before = malloc_bytes()
    try:
        for length in range(1, 120):
            singe_ops.concat([*pieces, torch.empty(length, device="meta")])
    finally:
        torch.ops._singe.end_plan(False)
    assert malloc_bytes() - before < 20 << 20


def test_the_portable_path_frees_intermediates():
    script = """
        import resource, torch, singe_ops

        @singe_ops.fuse
        def steps(x):
            for _ in range(250):
                x = x * 0.5 + 1
            return x

        x = torch.ones(1 << 20)
        steps(x[:1])
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert steps(x).unique().item() == 2
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
    """
    assert int(run_python(script)) < 200  # MiB, of 2,000 for all of them


@pytest.mark.cuda
def test_the_gradient_of_a_norm_has_one_kernel_for_all_orders():
    x = torch.rand(64, device="cuda", requires_grad=True)
    counts = []
    for order in (1.5, 2.5, 3.25, 4.0):
        torch.autograd.grad(singe_ops.vector_norm(x, order), x)
        counts.append(sum(_native.kernel_counts()))
    assert len(set(counts)) == 1


ALLOCATOR = """
#include <cstddef>
#include <dlfcn.h>
static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
extern "C" {
int allocations;
void* allocate(size_t bytes, int, void*) {
  void* memory = nullptr;
  reinterpret_cast<int (*)(void**, size_t)>(dlsym(driver, "cuMemAlloc_v2"))(&memory, bytes);
  return ++allocations, memory;
}
void release(void* memory, size_t, int, void*) {
  reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuMemFree_v2"))(memory);
}
}
"""


@pytest.mark.cuda
def test_results_and_workspaces_come_from_a_replaced_allocator(tmp_path):
    library = tmp_path / "allocator.so"
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=ALLOCATOR, text=True, check=True)
    script = f"""
        import ctypes, torch, singe_ops
        allocator = torch.cuda.memory.CUDAPluggableAllocator("{library}", "allocate", "release")
        torch.cuda.memory.change_current_allocator(allocator)
        torch.cuda.synchronize()
        count = ctypes.c_int.in_dll(ctypes.CDLL("{library}"), "allocations")
        x = torch.ones(1 << 20, device="cuda")
        before = count.value
        total = singe_ops.sum(x)
        print(count.value - before, total.item())
    """
    assert run_python(script) == f"2 {float(1 << 20)}"
