"""The speed targets, and how a result stands against each."""

import statistics
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from benchmarks.harness.case import Case, tensors_in
from benchmarks.harness.result import (
    COLD,
    COMPILED,
    EAGER,
    FROM_DISK,
    HOST_BASELINE,
    INDUCTOR,
    PEERS,
    SINGE,
    Result,
)
from benchmarks.harness.workloads import Large, Small, Workload

MIN_GEOMETRIC_MEAN = 0.97
MAX_TIMES_PEER = 1.03
MAX_US_OVER_PEER = 0.1
MAX_TIMES_PLAIN_LAYER = 1.02

MAX_COLD_MS = 150.0
MAX_COLD_MS_WITH_TRACING = 250.0
MAX_FROM_DISK_MS = 5.0

MIN_SWEEP_MEDIAN = 0.93
MIN_SWEEP_FIFTH_PERCENTILE = 0.80


@dataclass(frozen=True)
class Verdict:
    target: str
    value: float
    limit: float
    met: bool

    def __str__(self) -> str:
        relation = "<" if self.value < self.limit else ">" if self.value > self.limit else "="
        return f"{self.target} {self.value:.3f} {relation} {self.limit:g}"


def at_least(target: str, value: float, limit: float) -> Verdict:
    return Verdict(target, value, limit, value >= limit)


def at_most(target: str, value: float, limit: float) -> Verdict:
    return Verdict(target, value, limit, value <= limit)


def judge(workload: Workload, result: Result) -> list[Verdict]:
    """A verdict for each of the workload's targets that the run has the figures for."""
    if result.error is not None:
        return []
    if isinstance(workload, Large):
        verdicts = _judge_large(workload, result)
    else:
        verdicts = _judge_small(workload, result)
    return [*verdicts, *_judge_first_use(workload.case, result)]


def judge_backward(result: Result) -> list[Verdict]:
    return [] if result.error is not None else list(_judge_against_peers(result))


def geometric_mean(results: Iterable[Result], contender: str = SINGE) -> float:
    return statistics.geometric_mean(result.speed(contender) for result in results)


def _judge_large(workload: Large, result: Result) -> Iterator[Verdict]:
    yield at_least("speed", result.speed(), workload.min_speed)
    yield from _judge_against_peers(result)


def _judge_against_peers(result: Result) -> Iterator[Verdict]:
    yield from _judge_against("time/peer", result, SINGE, PEERS)
    yield from _judge_against("compiled/best", result, COMPILED, (SINGE, INDUCTOR))


def _judge_against(
    target: str, result: Result, contender: str, rivals: Container[str]
) -> Iterator[Verdict]:
    rival_us = _fastest_us(result, rivals)
    if contender not in result.device_us or rival_us is None:
        return
    if rival_us > 0:
        yield at_most(target, result.device_us[contender] / rival_us, MAX_TIMES_PEER)
    else:
        yield at_most(f"{contender} us beside views", result.device_us[contender], 0)


def _judge_small(workload: Small, result: Result) -> Iterator[Verdict]:
    singe_us = result.device_us[SINGE]
    if (peer_us := _fastest_us(result, PEERS)) is not None:
        yield at_most("us over peer", singe_us - peer_us, MAX_US_OVER_PEER)
    if workload.max_times_eager is not None and EAGER in result.device_us:
        yield at_most("time/eager", singe_us / result.device_us[EAGER], workload.max_times_eager)
    host_ratio = result.host_us[SINGE] / result.host_us[HOST_BASELINE]
    yield at_most("host/add", host_ratio, _max_host_ratio(workload.case))


def _judge_first_use(case: Case, result: Result) -> Iterator[Verdict]:
    # A fused function's first call also traces it, which no kernel cache can spare it.
    if case.op.fused:
        limits = {COLD: MAX_COLD_MS_WITH_TRACING}
    else:
        limits = {COLD: MAX_COLD_MS, FROM_DISK: MAX_FROM_DISK_MS}
    for state, limit in limits.items():
        if state in result.first_use_ms:
            yield at_most(f"{state} ms", result.first_use_ms[state], limit)


def _fastest_us(result: Result, contenders: Container[str]) -> float | None:
    return min((us for name, us in result.device_us.items() if name in contenders), default=None)


def _max_host_ratio(case: Case) -> float:
    if case.op.fused:
        return 2.0
    return 1.15 if len(tensors_in(case.args)) <= 2 else 1.5
