"""All that the loop does with CUDA's streams and graphs."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# In torch 2.11, no other thread may capture or draw random numbers during a capture.
capture_lock = threading.Lock()

_MIN_FREE_SHARE = 1 / 32


class Graph:
    """`work`, captured. This thread must have run it before, on another stream."""

    def __init__(self, work: Callable[[], Tensor], device: torch.device) -> None:
        current, side = torch.cuda.current_stream(device), _side_stream(device, "capture")
        with capture_lock, torch.cuda.stream(side):
            free, total = torch.cuda.mem_get_info(device)
            if free < total * _MIN_FREE_SHARE:  # A capture cannot reclaim cached memory.
                torch.cuda.empty_cache()
            side.wait_stream(current)
            try:
                self._graph, self._result = _capture(work, device)
            finally:
                current.wait_stream(side)

    def replay(self) -> Tensor:
        """The same tensor every time."""
        self._graph.replay()
        return self._result


class HostCopy:
    """Brings tensors to the host without waiting for work that is queued after this is made."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors
        self._device = tensors[0].device
        if self._device.type == "cuda":
            self._ready = torch.cuda.current_stream(self._device).record_event()

    def wait(self) -> list[Tensor]:
        if self._device.type != "cuda":
            return list(self._tensors)
        self._ready.synchronize()
        with torch.cuda.stream(_side_stream(self._device, "copy")):
            return [tensor.cpu() for tensor in self._tensors]


@functools.cache
def _side_stream(device: torch.device, purpose: str) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@functools.cache
def _workspace_pool(device: torch.device) -> torch.cuda.MemPool:
    return torch.cuda.MemPool()


def _allocate_cublas_workspaces(device: torch.device) -> None:
    """torch frees a stream's at any time. In a pool that lasts, graphs can go on using them."""
    with torch.cuda.use_mem_pool(_workspace_pool(device), device):
        x = torch.zeros(8, 8, device=device, dtype=torch.float32)
        torch.addmm(x[0], x @ x, x)  # With a bias it goes through cuBLASLt.


def _capture(
    work: Callable[[], Tensor], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """`torch.cuda.graph` would wait for every stream, and empty the allocator's cache."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    collects = gc.isenabled()
    try:
        gc.disable()  # Destroying another graph now would spoil the capture.
        _allocate_cublas_workspaces(device)
        _begin(graph, pool)
        return graph, work()
    finally:
        if collects:
            gc.enable()
        if torch.cuda.is_current_stream_capturing():
            _end(graph, pool)


def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    # The generator makes tensors here, which later captures update in any mode.
    with torch.inference_mode(False):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # After a spoilt capture, torch may leave its allocator and its generator in capture mode.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        sound = torch.cuda.CUDAGraph()  # Only the end of a sound capture resets the generator.
        _begin(sound, None)
        torch.zeros(1, device="cuda")
        sound.capture_end()
        raise
