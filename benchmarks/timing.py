"""Device time, host time and the floor, all in microseconds a call.

sets = input_sets(case)
speed = floor_time(case.nbytes) / device_time(case.op.singe, sets)
"""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from benchmarks.case import Args, Case, Function, Op, meta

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


def host_times(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median wall time of each call. They take turns, so that noise reaches all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_HOST_ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_HOST_CALLS):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


class _Recorder:
    """Captures graphs into one memory pool, so only the latest graph may be replayed.

    `torch.cuda.graph` empties the allocator's cache and starts a new pool each time, and the
    `cudaFree` and `cudaMalloc` calls that follow would take longer than the measurement.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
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
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool)
            try:
                work()
            finally:
                graph.capture_end()
        return graph


_recorder = functools.cache(_Recorder)


def _replay_times(graph: torch.cuda.CUDAGraph, replays: int) -> list[float]:
    """Queues the replays back to back, so that the device never waits for the host."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]  # type: ignore[no-untyped-call]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)]


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
