"""The named workloads' results, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.harness import targets
from benchmarks.harness.output import format_failure, format_table, format_verdicts
from benchmarks.harness.result import FLOOR, SINGE, Result
from benchmarks.harness.workloads import WORKLOADS, Large, Small


def as_text(results: Sequence[Result], opener: Result | None) -> str:
    sections = []
    if large := _measured(results, Large):
        rows = [_large_cells(result) for result in large]
        sections.append(_table("Large: speed is floor time over device time", large, rows))
        sections.append(_geometric_mean_line(large))
    if small := _measured(results, Small):
        rows = [_small_cells(result) for result in small]
        sections.append(_table("Small: device and host time in us", small, rows))
    if opener is not None and opener.error is None:
        times = ", ".join(f"{ms:.1f} ms {state}" for state, ms in opener.first_use_ms.items())
        sections.append(f"The {opener.name}, start-up included: {times}")
    failed = [result for result in (*results, opener) if result is not None and result.error]
    if failed:
        sections.append("\n".join(f"{result.name}: {format_failure(result)}" for result in failed))
    return "\n\n".join(sections)


def as_json(results: Sequence[Result], opener: Result | None) -> dict[str, object]:
    return {
        "geometric_means": _geometric_means(_measured(results, Large)),
        "first_kernel": None if opener is None else asdict(opener),
        "workloads": [
            {
                **asdict(result),
                "size": "large" if isinstance(WORKLOADS[result.name], Large) else "small",
                "verdicts": [asdict(verdict) for verdict in _verdicts(result)],
            }
            for result in results
        ],
    }


def _measured(results: Sequence[Result], size: type[Large | Small]) -> list[Result]:
    return [each for each in results if isinstance(WORKLOADS[each.name], size) and not each.error]


def _verdicts(result: Result) -> list[targets.Verdict]:
    return targets.judge(WORKLOADS[result.name], result)


def _contenders(result: Result) -> list[str]:
    return [name for name in result.device_us if name != FLOOR]


def _large_cells(result: Result) -> dict[str, str]:
    times = {f"{name} us": f"{result.device_us[name]:.1f}" for name in (FLOOR, SINGE)}
    return times | {name: f"{result.speed(name):.3f}" for name in _contenders(result)}


def _small_cells(result: Result) -> dict[str, str]:
    device = {name: f"{us:.2f}" for name, us in result.device_us.items()}
    return device | {f"host {name}": f"{us:.1f}" for name, us in result.host_us.items()}


def _table(title: str, results: Sequence[Result], cells: Sequence[dict[str, str]]) -> str:
    states = dict.fromkeys(state for result in results for state in result.first_use_ms)
    rows = []
    for result, figures in zip(results, cells, strict=True):
        first_use = {f"{state} ms": "-" for state in states}
        first_use |= {f"{state} ms": f"{ms:.1f}" for state, ms in result.first_use_ms.items()}
        kept = {} if result.kept_ops is None else {"kept": ",".join(result.kept_ops) or "none"}
        verdict = format_verdicts(_verdicts(result))
        rows.append({"workload": result.name, **figures, **first_use, **kept, "targets": verdict})
    return f"{title}\n{format_table(rows)}"


def _geometric_means(large: Sequence[Result]) -> dict[str, float]:
    contenders = _contenders(large[0]) if large else []
    return {name: targets.geometric_mean(large, name) for name in contenders}


def _geometric_mean_line(large: Sequence[Result]) -> str:
    means = _geometric_means(large)
    figures = ", ".join(f"{name} {mean:.3f}" for name, mean in means.items())
    verdict = targets.at_least("mean", means[SINGE], targets.MIN_GEOMETRIC_MEAN)
    total = sum(isinstance(workload, Large) for workload in WORKLOADS.values())
    return f"Geometric mean of {len(large)} of {total}: {figures}  {format_verdicts([verdict])}"
