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
                # In torch 2.14, destroying any graph frees its stream's cuBLAS workspace. So one is
                # destroyed now, and the next allocates a workspace in its own pool, which it keeps.
                _capture_and_destroy()
                self._graph, self._result = _capture(work)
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


def _capture(work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """`torch.cuda.graph` would wait for every stream, and empty the allocator's cache."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    collects = gc.isenabled()
    try:
        gc.disable()  # Destroying another graph now would spoil the capture.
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
        _capture_and_destroy()  # Only the end of a sound capture resets the generator.
        raise


def _capture_and_destroy() -> None:
    graph = torch.cuda.CUDAGraph()
    try:
        _begin(graph, None)
        torch.zeros(1, device="cuda")  # torch warns of an empty graph.
    finally:
        if torch.cuda.is_current_stream_capturing():
            graph.capture_end()
