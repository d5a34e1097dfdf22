"""Checks and times random cases beside eager torch. The exit status is 1 if any failed."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from benchmarks.harness import arguments, output
from benchmarks.harness.case import Case
from benchmarks.harness.measure import measure, precompile
from benchmarks.harness.result import EAGER, Result
from benchmarks.sweep import LARGE, MIDDLE, Band, name_cases
from benchmarks.sweep.sectors import sector_bytes
from benchmarks.sweep.summary import format_summary, format_worst_cases, summarize

# For each of singe, eager and the floor. Hundreds of cases average out what noise this leaves.
_BUDGET_US = 4_000.0


def main(argv: Sequence[str] | None = None) -> int:
    options, cases = _parse(argv)
    machine = output.describe_machine()

    output.progress(f"compiling {len(cases)} cases")
    precompile(cases.values())
    results: dict[str, list[Result]] = {}
    for done, (name, case) in enumerate(cases.items(), 1):
        result = measure(name, case, [EAGER], budget_us=_BUDGET_US, floor_bytes=sector_bytes(case))
        results.setdefault(_family_of(name), []).append(result)
        output.report_progress(done, len(cases), result)

    print(f"{machine['gpu']}, torch {machine['torch']}, seed {options.seed}")
    _print_report(results, options.band)
    settings = {"seed": options.seed, "bytes": [options.band.min_bytes, options.band.max_bytes]}
    output.write_json(options.json, {**machine, **settings, "families": _as_json(results)})
    return int(any(result.error for family in results.values() for result in family))


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, Case]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="NAME",
        help="a family such as movement, a case such as movement.216, or a pattern (default: all)",
    )
    parser.add_argument(
        "--middle",
        dest="band",
        action="store_const",
        const=MIDDLE,
        default=LARGE,
        help="cases of 256 KB to 32 MB, not 64 to 256 MB; adds the families attention and shrunk",
    )
    parser.add_argument(
        "--cases", type=arguments.positive_int, metavar="N", help="how many of each random family"
    )
    parser.add_argument("--seed", type=int, metavar="S", default=0, help="(default: 0)")
    arguments.add_json(parser, "sweep")
    options = parser.parse_args(argv)

    makers = name_cases(options.band, options.seed, options.cases)
    families = set(map(_family_of, makers))
    patterns = [f"{each}.*" if each in families else each for each in options.patterns]
    selected = arguments.select(parser, makers, patterns)
    return options, {name: make() for name, make in selected.items()}


def _family_of(name: str) -> str:
    return name.partition(".")[0]


def _print_report(results: Mapping[str, list[Result]], band: Band) -> None:
    for cases in results.values():
        print(f"\n{format_worst_cases(cases, band)}")
    print()
    for family, cases in results.items():
        summary = summarize(cases)
        print(format_summary(family, summary, band) if summary else f"{family}: every case failed")


def _as_json(results: Mapping[str, list[Result]]) -> dict[str, object]:
    return {
        family: {
            "summary": asdict(summary) if (summary := summarize(cases)) else None,
            "cases": [asdict(case) for case in cases],
        }
        for family, cases in results.items()
    }


if __name__ == "__main__":
    sys.exit(main())
