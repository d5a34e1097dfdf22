"""The backward passes' results, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.harness import targets
from benchmarks.harness.output import format_failure, format_table, format_verdicts
from benchmarks.harness.result import FLOOR, SINGE, Result


def as_text(results: Sequence[Result]) -> str:
    title = 'Backward passes: device time in us. "views" launches no kernel.'
    return f"{title}\n{format_table([cells(result) for result in results])}"


def as_json(results: Sequence[Result]) -> dict[str, object]:
    return {
        "workloads": [
            {**asdict(result), "verdicts": list(map(asdict, targets.judge_backward(result)))}
            for result in results
        ]
    }


def cells(result: Result) -> dict[str, str]:
    if result.error is not None:
        return {"workload": result.name, "targets": format_failure(result)}
    times = {name: f"{us:.1f}" if us else "views" for name, us in result.device_us.items()}
    has_speed = FLOOR in result.device_us and result.device_us[SINGE] > 0
    return {
        "workload": result.name,
        FLOOR: "-",
        **times,
        "singe speed": f"{result.speed():.3f}" if has_speed else "-",
        "targets": format_verdicts(targets.judge_backward(result)),
    }
