"""Checks and times one row for every contender."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.harness.check import check_relative_errors
from benchmarks.harness.profiling import kernels_of
from benchmarks.harness.result import SINGE
from benchmarks.harness.targets import Verdict, at_most
from benchmarks.model.contenders import Contender
from benchmarks.model.rows import Job, Row

# Sixteen layers of bfloat16 rounding part two right answers by a few percent.
_MAX_RELATIVE_ERROR = 0.1
_ROUNDS = 4
# Matmuls run the GPU into its power limit, where its clock swings, so a turn has to be long.
_WARM_UP_SECONDS, _TIMED_STEPS_PER_WARM_UP_STEP = 0.25, 4
_PROFILED_KERNELS = 16
_MAX_KERNEL_NAME = 110


@dataclass
class RowResult:
    """Each field is keyed by contender. The first that ran is the reference, and has no error."""

    ms: dict[str, float] = field(default_factory=dict)
    gib: dict[str, float] = field(default_factory=dict)
    relative_error: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def verdicts(self, row: Row) -> list[Verdict]:
        """For the targets whose peer ran."""
        return [
            at_most(f"{figure} of {peer}'s", figures[SINGE] / figures[peer], share)
            for figure, share, peer in row.targets
            if (figures := getattr(self, figure)).get(peer) and SINGE in figures
        ]


def measure(job: Job, names: Sequence[str], device: str) -> RowResult:
    """The contenders take turns in both orders, to share the noise. One that fails drops out."""
    result = RowResult()
    contenders = _checked(job, names, result)
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    turns = list(contenders.items())
    for _ in range(_ROUNDS):
        for name, contender in turns:
            if name not in result.failures:
                with _noting_failure(name, result), contender.active():
                    samples[name].append(_time(job, contender, device == "cuda"))
        turns.reverse()
    for name, taken in samples.items():
        if name not in result.failures:
            result.ms[name], result.gib[name] = map(statistics.median, zip(*taken, strict=True))
    return result


def profile(row: Row) -> str:
    """The kernels that take most of one of singe's steps."""
    job = row.job("cuda")
    call = job.contender(SINGE).call
    job.step(call)
    kernels = kernels_of(lambda: job.step(call))
    total_ms = sum(kernel.us for kernel in kernels) / 1e3
    launches = sum(kernel.launches for kernel in kernels)
    lines = [f"{row.name}: {total_ms:.2f} ms in {launches:.0f} launches"]
    for kernel in kernels[:_PROFILED_KERNELS]:
        name = kernel.name[:_MAX_KERNEL_NAME]
        lines.append(f"{kernel.us / 1e3:9.3f} ms {kernel.launches:4.0f} x {name}")
    return "\n".join(lines)


def _checked(job: Job, names: Sequence[str], result: RowResult) -> dict[str, Contender]:
    """Those whose results agree with the first that runs. Stock may well run out of memory."""
    contenders = {}
    reference: list[Tensor] = []
    for name in names:
        with _noting_failure(name, result):
            contender = job.contender(name)
            with contender.active():
                outputs = job.step(contender.call)
            if reference:
                error = check_relative_errors(outputs, reference, _MAX_RELATIVE_ERROR)
                result.relative_error[name] = error
            reference = reference or outputs
            contenders[name] = contender
    return contenders


def _time(job: Job, contender: Contender, on_gpu: bool) -> tuple[float, float]:
    """Wall ms a step, and the peak of allocated GiB."""
    steps = _warm_up(job, contender, on_gpu) * _TIMED_STEPS_PER_WARM_UP_STEP
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    held = 0 if job.counts_inputs or not on_gpu else torch.cuda.memory_allocated()
    start = time.perf_counter()
    for _ in range(steps):
        job.step(contender.call)
    if on_gpu:
        torch.cuda.synchronize()
    ms = (time.perf_counter() - start) * 1e3 / steps
    return ms, (torch.cuda.max_memory_allocated() - held) / 2**30 if on_gpu else 0.0


def _warm_up(job: Job, contender: Contender, on_gpu: bool) -> int:
    """Returns the number of steps that it took."""
    start, steps = time.perf_counter(), 0
    while steps == 0 or (on_gpu and time.perf_counter() - start < _WARM_UP_SECONDS):
        job.step(contender.call)
        steps += 1
        if on_gpu:
            torch.cuda.synchronize()
    return steps


@contextlib.contextmanager
def _noting_failure(name: str, result: RowResult) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        result.failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
