"""Condenses one family's results to its distribution of speeds and its worst cases."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.harness import targets
from benchmarks.harness.output import format_failure, format_table, format_verdicts
from benchmarks.harness.result import EAGER, SINGE, Result
from benchmarks.sweep import Band

_WORST_CASES_SHOWN = 10


@dataclass(frozen=True)
class Summary:
    cases: int
    median: float
    fifth_percentile: float
    eager_median: float
    eager_fifth_percentile: float
    slower_than_eager: int
    # Where both run at memory speed, either is the slower about half of the time.
    slower_than_eager_beyond_noise: int

    def verdicts(self, band: Band) -> list[targets.Verdict]:
        against_floor = [
            targets.at_least("median", self.median, targets.MIN_SWEEP_MEDIAN),
            targets.at_least("5th", self.fifth_percentile, targets.MIN_SWEEP_FIFTH_PERCENTILE),
        ]
        against_eager = targets.at_most("slower than eager", self.slower_than_eager_beyond_noise, 0)
        return [*against_floor, against_eager] if band.has_floor_targets else [against_eager]


def summarize(results: Sequence[Result]) -> Summary | None:
    """The figures of the cases that did not fail, or None if all did."""
    measured = [result for result in results if result.error is None]
    if not measured:
        return None
    singe, eager = ([result.speed(name) for result in measured] for name in (SINGE, EAGER))
    ratios = list(map(_times_eager, measured))
    return Summary(
        cases=len(measured),
        median=statistics.median(singe),
        fifth_percentile=_fifth_percentile(singe),
        eager_median=statistics.median(eager),
        eager_fifth_percentile=_fifth_percentile(eager),
        slower_than_eager=sum(ratio > 1 for ratio in ratios),
        slower_than_eager_beyond_noise=sum(ratio > targets.MAX_TIMES_PEER for ratio in ratios),
    )


def format_summary(family: str, summary: Summary, band: Band) -> str:
    return (
        f"{family}, {summary.cases} cases: median {summary.median:.3f} "
        f"(eager {summary.eager_median:.3f}), 5th percentile {summary.fifth_percentile:.3f} "
        f"(eager {summary.eager_fifth_percentile:.3f}), {summary.slower_than_eager} slower than "
        f"eager ({summary.slower_than_eager_beyond_noise} by over {targets.MAX_TIMES_PEER - 1:.0%})"
        f"  {format_verdicts(summary.verdicts(band))}"
    )


def format_worst_cases(results: Sequence[Result], band: Band) -> str:
    """The slowest cases and all that lose to eager, each with its plan, and then every failure."""
    measured = [result for result in results if result.error is None]
    measured.sort(key=Result.speed if band.has_floor_targets else lambda each: -_times_eager(each))
    worst = [
        result
        for rank, result in enumerate(measured)
        if rank < _WORST_CASES_SHOWN or _times_eager(result) > targets.MAX_TIMES_PEER
    ]
    lines = []
    if worst:
        heading, *rows = format_table([_cells(result) for result in worst]).splitlines()
        lines.append(heading)
        for row, result in zip(rows, worst, strict=True):
            lines += [row, *(f"    {' '.join(launch.values())}" for launch in result.launches)]
    lines += [f"{each.name} {each.call}: {format_failure(each)}" for each in results if each.error]
    return "\n".join(lines)


def _cells(result: Result) -> dict[str, str]:
    return {
        "worst cases": result.name,
        "singe us": f"{result.device_us[SINGE]:.2f}",
        **{name: f"{result.speed(name):.2f}" for name in (SINGE, EAGER)},
        "time/eager": f"{_times_eager(result):.2f}",
        "call, with tensors as dtype[sizes]:[strides]+offset, and its launches": result.call,
    }


def _times_eager(result: Result) -> float:
    return result.device_us[SINGE] / result.device_us[EAGER]


def _fifth_percentile(values: Sequence[float]) -> float:
    """By nearest rank, so that it is the speed of a real case."""
    return sorted(values)[math.ceil(len(values) / 20) - 1]
