"""Checks and times one row for every contender."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.harness.check import WrongResultError, check_relative_errors
from benchmarks.harness.profiling import kernels_of
from benchmarks.harness.result import SINGE
from benchmarks.harness.targets import Verdict, at_least
from benchmarks.model.contenders import LIGER, STOCK, Contender
from benchmarks.model.rows import Row

# Sixteen layers of bfloat16 rounding part two right answers by a few percent.
_MAX_RELATIVE_ERROR = 0.1
_ROUNDS, _STEPS_IN_A_ROUND = 3, 2
_PROFILED_KERNELS = 16
_MAX_KERNEL_NAME = 110


@dataclass
class RowResult:
    """Each field is keyed by contender."""

    ms: dict[str, float] = field(default_factory=dict)
    peak_gib: dict[str, float] = field(default_factory=dict)
    relative_error: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def speedup(self, over: str) -> float | None:
        return self.ms[over] / self.ms[SINGE] if {over, SINGE} <= self.ms.keys() else None

    def verdicts(self, row: Row) -> list[Verdict]:
        limits = {STOCK: row.min_speedup} | ({LIGER: 1.0} if row.must_beat_liger else {})
        return [
            at_least(f"times {rival}", speedup, limit)
            for rival, limit in limits.items()
            if (speedup := self.speedup(rival)) is not None
        ]


def measure(row: Row, contenders: Mapping[str, Contender]) -> RowResult:
    """The contenders take turns, so that noise reaches all alike. One that fails drops out."""
    result = RowResult()
    _check(row, contenders, result)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, contender in contenders.items():
            if name not in result.failures:
                with _running(name, contender, result):
                    ms, result.peak_gib[name] = _time(row, contender, _STEPS_IN_A_ROUND)
                    samples[name].append(ms)
    for name in contenders:
        if name not in result.failures:
            result.ms[name] = statistics.median(samples[name])
    return result


def profile(row: Row, contender: Contender) -> str:
    """The kernels that take most of one step."""
    steps = row.steps(contender.model)
    next(steps)
    kernels = kernels_of(lambda: next(steps))
    total_ms = sum(kernel.us for kernel in kernels) / 1e3
    launches = sum(kernel.launches for kernel in kernels)
    lines = [f"{row.name}: {total_ms:.2f} ms in {launches:.0f} launches"]
    for kernel in kernels[:_PROFILED_KERNELS]:
        name = kernel.name[:_MAX_KERNEL_NAME]
        lines.append(f"{kernel.us / 1e3:9.3f} ms {kernel.launches:4.0f} x {name}")
    return "\n".join(lines)


def _check(row: Row, contenders: Mapping[str, Contender], result: RowResult) -> None:
    outputs: dict[str, list[Tensor]] = {}
    for name, contender in contenders.items():
        with _running(name, contender, result):
            outputs[name] = next(row.steps(contender.model))
            if name != STOCK:
                if STOCK not in outputs:
                    raise WrongResultError("there is no stock result to compare with")
                result.relative_error[name] = check_relative_errors(
                    outputs[name], outputs[STOCK], _MAX_RELATIVE_ERROR
                )


def _time(row: Row, contender: Contender, count: int) -> tuple[float, float]:
    """Wall ms a step after one to warm up, and the peak of allocated GiB, weights included."""
    on_gpu = contender.model.device.type == "cuda"
    steps = row.steps(contender.model)
    next(steps)
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    if on_gpu:
        torch.cuda.synchronize()
    ms = (time.perf_counter() - start) * 1e3 / count
    return ms, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0


@contextlib.contextmanager
def _running(name: str, contender: Contender, result: RowResult) -> Iterator[None]:
    try:
        with contender.active():
            yield
    except Exception as error:
        result.failures[name] = f"{type(error).__name__}: {error}"
        contender.model.zero_grad()  # The others share these weights.
