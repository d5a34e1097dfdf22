"""Times `generate` of patched models. The exit status is 1 if a row failed."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

import torch
import transformers

from benchmarks.generate.measure import PEERS, RowResult, measure, profile
from benchmarks.generate.rows import ROWS, Row
from benchmarks.harness import arguments, output


def main(argv: Sequence[str] | None = None) -> int:
    options, rows = _parse(argv)
    on_gpu = options.device == "cuda"
    machine = output.describe_machine() if on_gpu else {"torch": str(torch.__version__)}
    machine["transformers"] = transformers.__version__

    results, table = [], []
    for row in rows:
        results.append(measure(row if on_gpu else row.tiny(), options.device, options.peers))
        table.append(_cells(row, results[-1]))
        output.report_cells(table[-1])

    print(", ".join(f"{key} {value}" for key, value in machine.items()), end="\n\n")
    print(output.format_table(table))
    figures = {result.name: dataclasses.asdict(result) for result in results}
    output.write_json(options.json, {**machine, "rows": figures})
    for row, result in zip(rows, results, strict=True):
        if options.profile and row.timed == "token" and result.ms:
            print(f"\n{profile(row)}")
    return int(any(result.error for result in results))


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generate", description=__doc__)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(PEERS),
        default=[],
        help="more to time than the targets need; compiled is stock with a static cache",
    )
    arguments.add_json(parser, "generate")
    return arguments.parse_for_models(parser, argv, {row.name: row for row in ROWS}, "llama1b.*")


def _cells(row: Row, result: RowResult) -> dict[str, str]:
    figures = {
        "floor ms": result.floor_ms,
        **{f"{name} ms": ms for name, ms in result.ms.items()},
        "speed": result.speed,
        "target": row.min_speed,
        "error": result.relative_error,
    }
    verdict = output.format_verdicts(result.verdicts)
    return {
        "row": row.name,
        "time of a": row.timed,
        **{heading: f"{figure:.3f}" for heading, figure in figures.items() if figure},
        "verdict": output.format_failure(result) if result.error else verdict,
    }


if __name__ == "__main__":
    sys.exit(main())
