"""Times a compiled Llama decoder layer. The exit status is 1 if any step raised or was wrong."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Sequence

from benchmarks.harness import arguments, inductor, output
from benchmarks.layer.llama import LAYERS
from benchmarks.layer.measure import RowResult, measure, prepare, profile, run_once
from benchmarks.layer.rows import ROWS, Row


def main(argv: Sequence[str] | None = None) -> int:
    options, rows = _parse(argv)
    machine = output.describe_machine()

    output.progress(f"compiling {len(rows)} steps")
    inductor.warm_cache([functools.partial(run_once, row, name) for row in rows for name in LAYERS])
    measured = []
    for row in rows:
        result, steps = measure(row, prepare(), options.rounds)
        measured.append((result, steps))
        output.report_cells(_cells(result))
    for result, steps in measured:
        if result.error is None:
            profile(result, steps)

    results = [result for result, _ in measured]
    print(f"{machine['gpu']}, torch {machine['torch']}; times are us a step\n")
    print(output.format_table([_cells(result) for result in results]))
    output.write_json(options.json, {**machine, "rows": [_as_json(each) for each in results]})
    return int(any(result.error for result in results))


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer", description=__doc__)
    parser.add_argument(
        "--rounds",
        type=arguments.positive_int,
        default=40,
        metavar="N",
        help="turns that each layer takes on each clock (default: %(default)s)",
    )
    arguments.add_json(parser, "layer")
    return arguments.parse_with_patterns(parser, argv, {row.name: row for row in ROWS}, "decode.*")


def _cells(result: RowResult) -> dict[str, str]:
    cells = {"step": result.name}
    for clock in result.samples_us:
        cells |= {f"{clock} {name}": f"{result.median_us(clock, name):.1f}" for name in LAYERS}
        cells[f"{clock} ratio"] = f"{result.ratio(clock):.3f}"
    if result.error is not None:
        return cells | {"targets": output.format_failure(result)}
    return cells | {"targets": output.format_verdicts(result.verdicts())}


def _as_json(result: RowResult) -> dict[str, object]:
    medians = {
        f"{clock}_us": {name: result.median_us(clock, name) for name in LAYERS}
        for clock in result.samples_us
    }
    verdicts = [dataclasses.asdict(verdict) for verdict in result.verdicts()]
    return {**dataclasses.asdict(result), **medians, "verdicts": verdicts}


if __name__ == "__main__":
    sys.exit(main())
