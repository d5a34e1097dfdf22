"""Runs the real planner and the real generated kernels on CPU tensors.

Each kernel's source is compiled by g++ under UBSan, with a host version of `intrinsics.cuh`.
Every memory access is checked against the bounds of the launch's own operands.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from pathlib import Path

from singe_ops import _native

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "csrc" / "kernels"
CACHE = HERE.parents[1] / "build" / "emulator"

MACHINE_FLAGS = ["-std=c++20", "-O2", "-Wall", "-Wextra", "-Wl,--no-as-needed", "-lubsan"]
KERNEL_FLAGS = ["-std=c++17", "-O0", "-fsanitize=undefined", "-fno-sanitize=null,alignment,vptr"]
KERNEL_FLAGS += ["-fno-exceptions", "-ffp-contract=off", "-nostdlib", "-lgcc", "-Wl,-Bsymbolic"]


class Target(ctypes.Structure):
    _fields_ = (
        ("architecture", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("l2_bytes", ctypes.c_int64),
        ("threads_per_multiprocessor", ctypes.c_int),
    )


@contextlib.contextmanager
def emulate(multiprocessors=2, kernels=KERNELS):
    """Sends singe ops on CPU tensors to the emulator.

    The emulated GPU is small, so that small tensors get the plans of large ones.
    """
    gpu = Target(90, multiprocessors, multiprocessors << 17, 2048)
    _active.append((_callback(Path(kernels)), gpu))
    _set_emulator(*_active[-1])
    try:
        yield
    finally:
        _active.pop()
        _set_emulator(*_active[-1])


Emulate = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_active = [(Emulate(), Target())]
_one_launch = threading.Lock()
_set_emulator = ctypes.CDLL(str(_native.LIBRARY)).singe_set_emulator
_set_emulator.argtypes = (Emulate, Target)


@functools.cache
def _callback(kernels):
    @Emulate
    def run(launch, message, capacity):
        try:
            source = ctypes.cast(launch, ctypes.POINTER(ctypes.c_char_p))[0].decode()
            with _one_launch:
                kernel = _kernel(source, kernels)
                threads = ctypes.c_uint.in_dll(kernel, "emulated_threads")
                cluster = ctypes.c_uint.in_dll(kernel, "emulated_cluster")
                fault = _machine().emulated_launch(kernel.emulated_kernel, launch, threads, cluster)
        except BaseException as error:  # it cannot cross the C++ frames above
            fault = f"{type(error).__name__}: {error}".encode()
        text = fault[: capacity - 1] + b"\0"
        ctypes.memmove(message, text, len(text))
        return not fault

    return run


@functools.cache
def _machine():
    files = {name: (HERE / name).read_text() for name in ("machine.h", "machine.cpp")}
    machine = ctypes.CDLL(_compiled(files, "machine.cpp", MACHINE_FLAGS), ctypes.RTLD_GLOBAL)
    machine.emulated_launch.argtypes = (ctypes.c_void_p,) * 2 + (ctypes.c_uint,) * 2
    machine.emulated_launch.restype = ctypes.c_char_p
    return machine


@functools.cache
def _headers(kernels):
    paths = [*sorted(kernels.glob("*.cuh")), HERE / "intrinsics.cuh", HERE / "machine.h"]
    return {path.name: path.read_text() for path in paths}


@functools.cache
def _kernel(source, kernels):
    _machine()
    files = _headers(kernels) | {"kernel.cpp": source}
    return ctypes.CDLL(_compiled(files, "kernel.cpp", KERNEL_FLAGS))


def _compiled(files, main, flags):
    library = CACHE / f"{hashlib.sha256(repr((files, flags)).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            command = ["g++", "-shared", "-fPIC", "-pipe", main, *flags, "-o", "out.so"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(done.stderr)
            os.replace(Path(folder, "out.so"), library)
    return str(library)
