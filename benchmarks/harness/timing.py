"""Device time, host time and the floor, all in microseconds a call.

sets = input_sets(case)
speed = floor_time(case.nbytes) / device_time(case.op.singe, sets)
"""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from benchmarks.harness.case import Args, Case, Function, Op, meta

Call = Callable[[], object]

DEFAULT_BUDGET_US = 20_000.0

# One rotation moves this many times the size of L2, so that no call finds its data there.
_L2_MULTIPLE = 6
# Operands of a few KB would need thousands of sets for that. At this limit they stay in L2, as
# they do in a model, where the previous kernel has just written them.
_MAX_INPUT_SETS = 128
# Enough to spread the few microseconds between two replays thinly.
_MIN_CALLS_PER_GRAPH = 12
_MIN_REPLAYS, _MAX_REPLAYS = 3, 51

_HOST_CALLS = 200
_HOST_ROUNDS = 11

# A hold is counted in cycles. It must outlast the host's queueing, at the highest clock.
_MAX_CYCLES_PER_US = 2_000
_HOLD_MARGIN = 1.25

# For this long a freed GiB, an H100 moves 14% less in any kernel, as if it were being wiped.
_WIPE_SECONDS_PER_GIB = 0.004

_NEGATE = Op("neg", torch.neg)


def input_sets(case: Case) -> list[Args]:
    """Random arguments for `device_time`, as many sets as it takes to defeat L2."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    count = _clamp(math.ceil(_L2_MULTIPLE * l2_bytes / case.nbytes), 2, _MAX_INPUT_SETS)
    return [case.random_args(seed=seed) for seed in range(count)]


def device_time(
    function: Function, sets: Sequence[Args], budget_us: float = DEFAULT_BUDGET_US
) -> float:
    """The median over replays, for about `budget_us`, of a graph that rotates through `sets`."""
    function(*sets[0])  # Compiling and autotuning happen here, outside the capture.
    calls = list(sets) * math.ceil(_MIN_CALLS_PER_GRAPH / len(sets))
    # The list keeps every output alive to the end of the capture, so each has its own buffer.
    graph = _recorder().capture(lambda: [function(*args) for args in calls])

    (warm_up_us,) = _replay_times(graph, 1)
    replays = _clamp(round(budget_us / warm_up_us), _MIN_REPLAYS, _MAX_REPLAYS)
    return statistics.median(_replay_times(graph, replays)) / len(calls)


@functools.cache
def floor_time(nbytes: int, budget_us: float = DEFAULT_BUDGET_US) -> float:
    """The device time of a dense float32 `torch.neg` that reads and writes `nbytes` in all."""
    length = math.ceil(nbytes / (2 * torch.float32.itemsize))
    case = _NEGATE.on(meta(torch.float32, length))
    return device_time(case.op.eager, input_sets(case), budget_us)


def on_capture_stream() -> contextlib.AbstractContextManager[object]:
    """Makes the stream that `device_time` captures the current one."""
    return torch.cuda.stream(_recorder().stream)


def host_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """The median time that each call keeps the host."""
    samples = take_turns(functools.partial(_host_time, count=_HOST_CALLS), calls, _HOST_ROUNDS)
    return {name: statistics.median(times) for name, times in samples.items()}


def take_turns(
    clock: Callable[[Call], float], calls: Mapping[str, Call], rounds: int
) -> dict[str, list[float]]:
    """Each call's time in each round. Noise and drift reach all alike, and none always leads."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for _ in range(rounds):
        for name in order:
            samples[name].append(clock(calls[name]))
        order.reverse()
    return samples


def wall_time(call: Call, count: int) -> float:
    """Until the device has finished `count` calls in a row, so the slower of it and the host."""
    host_us = _host_time(call, count)
    start = time.perf_counter()
    torch.cuda.synchronize()
    return host_us + (time.perf_counter() - start) * 1e6 / count


def queued_time(call: Call, count: int) -> float:
    """Device time of a call that cannot be captured: the device is held while the host queues."""
    hold_us = _HOLD_MARGIN * count * _host_time(call, 1)
    start, end = _marks(2)
    torch.cuda._sleep(round(hold_us * _MAX_CYCLES_PER_US))  # type: ignore[no-untyped-call]
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / count


def _host_time(call: Call, count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) * 1e6 / count


def _release_memory() -> None:
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / 2**30 * _WIPE_SECONDS_PER_GIB)


class _Recorder:
    """Captures graphs into one memory pool, so only the latest graph may be replayed.

    `torch.cuda.graph` empties the allocator's cache and starts a new pool each time, and the
    `cudaFree` and `cudaMalloc` calls that follow would take longer than the measurement.
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._capacity = torch.cuda.get_device_properties().total_memory
        # A pool lives as long as one of its graphs. This one also leaves a single large block
        # behind, from which later captures carve outputs of any size without growing the pool.
        self._keep_alive = self.capture(
            lambda: torch.empty(self._capacity // 8, dtype=torch.uint8, device="cuda")[:1].zero_()
        )

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # The allocator cannot release its cache during a capture, however short of memory it is.
        if torch.cuda.memory_reserved() > self._capacity // 2:
            _release_memory()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(pool=self._pool)
            try:
                work()
            finally:
                graph.capture_end()
        return graph


_recorder = functools.cache(_Recorder)


def _replay_times(graph: torch.cuda.CUDAGraph, replays: int) -> list[float]:
    """Queues the replays back to back, so that the device never waits for the host."""
    marks = _marks(replays + 1)
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)]


def _marks(count: int) -> list[Any]:
    return [torch.cuda.Event(enable_timing=True) for _ in range(count)]  # type: ignore[no-untyped-call]


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
