"""What the commands share: the GPU check, progress lines, text tables and the JSON file."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.harness.result import FLOOR, SINGE, Fallible, Result
from benchmarks.harness.targets import Verdict

_MAX_ERROR_WIDTH = 300


def describe_machine() -> dict[str, str]:
    """The GPU and the versions in use. Without a GPU, says so and exits."""
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU, and torch finds none on this machine.")
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
    }


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def report_progress(done: int, total: int, result: Result) -> None:
    """Gives the main figures too, so that an interrupted run is not lost."""
    if result.error is None:
        outcome = f"{result.device_us[SINGE]:.2f} us, floor {result.device_us[FLOOR]:.2f} us"
    else:
        outcome = format_failure(result)
    progress(f"[{done}/{total}] {result.name}: {outcome}")


def report_cells(cells: Mapping[str, str]) -> None:
    """A table's row ahead of the table, for the same reason."""
    progress(", ".join(f"{heading} {cell}" for heading, cell in cells.items()))


def format_failure(result: Fallible) -> str:
    return f"FAILED {' '.join(str(result.error).split())[:_MAX_ERROR_WIDTH]}"


def format_verdicts(verdicts: Sequence[Verdict]) -> str:
    missed = [str(verdict) for verdict in verdicts if not verdict.met]
    return f"MISSED {', '.join(missed)}" if missed else "ok"


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Rows of cells by heading. The first and last columns are text, and the others figures."""
    *_, last_heading = rows[0]
    others = (heading for row in rows for heading in row if heading != last_heading)
    headings = [*dict.fromkeys(others), last_heading]
    lines = [headings, *([row.get(heading, "-") for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), last])
        for first, *figures, last in lines
    )


def write_json(path: Path, document: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1) + "\n")
    progress(f"wrote {path}")
