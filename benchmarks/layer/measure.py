"""Checks, times and profiles one row for both layers."""

import functools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch._dynamo

from benchmarks.harness import timing
from benchmarks.harness.check import check_relative_errors
from benchmarks.harness.profiling import Kernel, kernels_of
from benchmarks.harness.result import SINGE, Fallible
from benchmarks.harness.targets import MAX_TIMES_PLAIN_LAYER, Verdict, at_most
from benchmarks.layer.llama import LAYERS, LLAMA_3_8B, PLAIN, Weights
from benchmarks.layer.rows import ROWS, Row, Step

WALL, DEVICE = "wall", "device"

# Rounding to bfloat16 at other points parts two right answers by about one percent.
_MAX_RELATIVE_ERROR = 0.04
# CUDA graphs replay from the third run on.
_WARM_UP_RUNS = 3
# Short turns let both layers see the same clocks and power.
_TURN_US = 8_000.0
# The driver queues about a thousand launches before it makes the host wait.
_MAX_STEPS_A_TURN = 20
_PROFILED_RUNS = 5


@dataclass
class RowResult(Fallible):
    name: str
    relative_error: float | None = None
    # A step's time in each round, keyed by WALL and DEVICE, and then by contender.
    samples_us: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    kernels: dict[str, list[Kernel]] = field(default_factory=dict)

    def median_us(self, clock: str, contender: str) -> float:
        return statistics.median(self.samples_us[clock][contender])

    def ratio(self, clock: str) -> float:
        """singe's time over plain's, taken within each round so that drift cancels."""
        pairs = zip(self.samples_us[clock][SINGE], self.samples_us[clock][PLAIN], strict=True)
        return statistics.median(singe / plain for singe, plain in pairs)

    def verdicts(self) -> list[Verdict]:
        return [
            at_most(f"{clock}/plain", self.ratio(clock), MAX_TIMES_PLAIN_LAYER)
            for clock in self.samples_us
        ]


@functools.cache
def prepare() -> Weights:
    """Sets this process up, and gives the weights."""
    # cuDNN builds a plan for each new length, so a model that decodes turns it off.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Every row stays compiled, to be profiled once all are timed.
    torch._dynamo.config.recompile_limit = 2 * len(ROWS)
    torch.manual_seed(0)
    return Weights(LLAMA_3_8B, "cuda")


def run_once(row: Row, contender: str) -> None:
    """A job for `inductor.warm_cache`."""
    row.step(contender, prepare()).run()


def measure(row: Row, weights: Weights, rounds: int) -> tuple[RowResult, dict[str, Step]]:
    """The figures, and the compiled steps for `profile`. Failure is part of the result."""
    result = RowResult(row.name)
    steps = {}
    with result.recording_errors():
        steps = {contender: row.step(contender, weights) for contender in LAYERS}
        result.relative_error = _check(steps)
        result.samples_us = _time({name: step.run for name, step in steps.items()}, rounds)
    return result, steps


def profile(result: RowResult, steps: Mapping[str, Step]) -> None:
    with result.recording_errors():
        for contender, step in steps.items():
            result.kernels[contender] = kernels_of(step.run, _PROFILED_RUNS)


def _check(steps: Mapping[str, Step]) -> float:
    observed = {}
    for contender, step in steps.items():
        for _ in range(_WARM_UP_RUNS):
            step.run()
        # Copies, since the next CUDA graph to run may write over these.
        observed[contender] = [tensor.clone() for tensor in step.observe(step.run())]
    return check_relative_errors(observed[SINGE], observed[PLAIN], _MAX_RELATIVE_ERROR)


def _time(
    runs: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, dict[str, list[float]]]:
    step_us = min(timing.wall_time(runs[PLAIN], 1) for _ in range(_WARM_UP_RUNS))
    count = min(math.ceil(_TURN_US / step_us), _MAX_STEPS_A_TURN)
    return {
        WALL: timing.take_turns(functools.partial(timing.wall_time, count=count), runs, rounds),
        DEVICE: timing.take_turns(functools.partial(timing.queued_time, count=count), runs, rounds),
    }
