"""NVRTC is found wherever torch keeps it, serves any GPU, and leaves the process as it was."""

import resource
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import singe_ops
from singe_ops import _native
from singe_ops._plan.dry_run import DryRun, Gpu
from tests.support.nvrtc import needs_nvrtc, new_kernel
from tests.support.processes import run_python


@pytest.mark.parametrize(
    ("cuda", "file"),
    [("12.8", "cuda_nvrtc/lib/libnvrtc.so.12"), ("13.0", "cu13/lib/libnvrtc.so.13")],
)
def test_nvidias_wheel_comes_before_the_system(cuda, file, tmp_path, monkeypatch):
    library = tmp_path / "nvidia" / file
    library.parent.mkdir(parents=True)
    library.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    first, *_, last = _native.nvrtc_candidates()
    assert (first, last) == (str(library), library.name)


# NVRTC 12.3 has none of the later options. Like 13.0, this one opens its builtins by name alone.
EARLY_NVRTC = """
    #include <dlfcn.h>
    #include <string.h>

    extern "C" {
    int nvrtcVersion(int* major, int* minor) { *major = 12, *minor = 3; return 0; }
    int nvrtcGetNumSupportedArchs(int* count) { *count = 1; return 0; }
    int nvrtcGetSupportedArchs(int* all) { *all = 90; return 0; }
    const char* nvrtcGetErrorString(int code) { return code == 5 ? "bad option" : "no builtins"; }
    int nvrtcCompileProgram(void*, int count, const char** options) {
      for (int i = 0; i < count; ++i) {
        if (!strcmp(options[i], "--minimal") || !strcmp(options[i], "--no-cache")) return 5;
      }
      return dlopen("libnvrtc-builtins.so.12.3", RTLD_NOW) ? 0 : 7;
    }
    #define SUCCEEDS(name) int name() { return 0; }
    #define TEXT(name) SUCCEEDS(name) int name##Size(void*, size_t* n) { *n = 1; return 0; }
    SUCCEEDS(nvrtcCreateProgram) SUCCEEDS(nvrtcDestroyProgram)
    TEXT(nvrtcGetProgramLog) TEXT(nvrtcGetCUBIN) TEXT(nvrtcGetPTX)
    }
"""


def test_an_early_nvrtc_that_torch_did_not_load_compiles(tmp_path):
    for name, source in {"libnvrtc.so.12": EARLY_NVRTC, "libnvrtc-builtins.so.12.3": ""}.items():
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", f"-Wl,-soname,{name}", "-o", name]
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    script = f"""
        import torch, singe_ops

        torch.ops._singe.set_nvrtc_candidates(["{tmp_path}/libnvrtc.so.12"])
        singe_ops.plan("sum", torch.ones(64), arch="sm_90").compile()
        print(singe_ops._native.kernel_counts().compiled, torch.ops._singe.describe_nvrtc())
    """
    assert run_python(script, SINGE_CACHE_DIR=tmp_path) == f"1 12.3, {tmp_path}/libnvrtc.so.12"


def compile_for(architecture):
    with DryRun(Gpu(architecture, 100, 1 << 20, 2048)) as dry_run:
        singe_ops.add(torch.empty(64, device="meta"), 1)
    dry_run.compile()


@needs_nvrtc
@pytest.mark.parametrize(
    ("architecture", "option", "mark"),
    [
        (99, b"=sm_90 ", b"\x7fELF"),  # its driver may be older than NVRTC, and refuse PTX
        (990, b"=compute_", b".target sm_"),
    ],
)
def test_a_gpu_that_nvrtc_does_not_know(architecture, option, mark, tmp_path, monkeypatch):
    monkeypatch.setenv("SINGE_CACHE_DIR", str(tmp_path))
    compile_for(architecture)
    (entry,) = tmp_path.glob("kernels/*")
    assert option in entry.read_bytes()
    assert mark in entry.read_bytes()


@needs_nvrtc
def test_a_gpu_that_nvrtc_has_dropped_is_refused_with_a_remedy():
    with pytest.raises(RuntimeError, match=r"sm_35 is too old for NVRTC .* an earlier CUDA"):
        compile_for(35)


@needs_nvrtc
def test_threads_compile_at_once_and_leave_the_stack_limit_alone():
    kernels, before = [new_kernel() for _ in range(4)], _native.kernel_counts().compiled
    limits = {resource.getrlimit(resource.RLIMIT_STACK)}
    with ThreadPoolExecutor(len(kernels)) as pool:
        compiles = [pool.submit(kernel.compile) for kernel in kernels]
        while not all(each.done() for each in compiles):
            limits.add(resource.getrlimit(resource.RLIMIT_STACK))
            time.sleep(0.001)
    assert _native.kernel_counts().compiled == before + len(kernels)
    assert len(limits) == 1


@needs_nvrtc
def test_a_child_forked_during_a_compile_can_compile(tmp_path):
    script = """
        import os, signal, threading, time
        from tests.support.nvrtc import new_kernel

        statuses = []
        for delay in (0.005, 0.02, 0.04, 0.08):
            ours, childs = new_kernel(), new_kernel()
            thread = threading.Thread(target=ours.compile)
            thread.start()
            time.sleep(delay)
            if os.fork() == 0:
                signal.alarm(30)
                childs.compile()
                os._exit(0)
            thread.join()
            statuses.append(os.wait()[1])
        print(statuses)
    """
    assert run_python(script, SINGE_CACHE_DIR=tmp_path) == "[0, 0, 0, 0]"
