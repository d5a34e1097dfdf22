"""Condenses one family's results to its distribution of speeds and its worst cases."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import targets
from benchmarks.output import format_failure, format_table, format_verdicts
from benchmarks.result import EAGER, SINGE, Result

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

    def verdicts(self) -> list[targets.Verdict]:
        return [
            targets.at_least("median", self.median, targets.MIN_SWEEP_MEDIAN),
            targets.at_least("5th", self.fifth_percentile, targets.MIN_SWEEP_FIFTH_PERCENTILE),
            targets.at_most("slower than eager", self.slower_than_eager_beyond_noise, 0),
        ]


def summarize(results: Sequence[Result]) -> Summary | None:
    """The figures of the cases that did not fail, or None if all did."""
    measured = [result for result in results if result.error is None]
    if not measured:
        return None
    singe, eager = ([result.speed(name) for result in measured] for name in (SINGE, EAGER))
    ratios = [result.device_us[SINGE] / result.device_us[EAGER] for result in measured]
    return Summary(
        cases=len(measured),
        median=statistics.median(singe),
        fifth_percentile=_fifth_percentile(singe),
        eager_median=statistics.median(eager),
        eager_fifth_percentile=_fifth_percentile(eager),
        slower_than_eager=sum(ratio > 1 for ratio in ratios),
        slower_than_eager_beyond_noise=sum(ratio > targets.MAX_TIMES_PEER for ratio in ratios),
    )


def format_summary(family: str, summary: Summary) -> str:
    return (
        f"{family}, {summary.cases} cases: median {summary.median:.3f} "
        f"(eager {summary.eager_median:.3f}), 5th percentile {summary.fifth_percentile:.3f} "
        f"(eager {summary.eager_fifth_percentile:.3f}), {summary.slower_than_eager} slower than "
        f"eager ({summary.slower_than_eager_beyond_noise} by over {targets.MAX_TIMES_PEER - 1:.0%})"
        f"  {format_verdicts(summary.verdicts())}"
    )


def format_worst_cases(results: Sequence[Result]) -> str:
    """The slowest cases, and then every failure."""
    slowest = sorted((result for result in results if result.error is None), key=Result.speed)
    rows = [
        {
            "worst cases": result.name,
            **{name: f"{result.speed(name):.2f}" for name in (SINGE, EAGER)},
            "call, with tensors as dtype[sizes]:[strides]+offset": result.call,
        }
        for result in slowest[:_WORST_CASES_SHOWN]
    ]
    lines = [format_table(rows)] if rows else []
    lines += [f"{each.name} {each.call}: {format_failure(each)}" for each in results if each.error]
    return "\n".join(lines)


def _fifth_percentile(values: Sequence[float]) -> float:
    """By nearest rank, so that it is the speed of a real case."""
    return sorted(values)[math.ceil(len(values) / 20) - 1]
