"""Times prefill and training steps, and a head with its loss. The status is 1 if singe failed."""

import argparse
import dataclasses
import gc
import sys
from collections.abc import Sequence

import torch
import transformers

from benchmarks.generate.models import stock_and_patched
from benchmarks.harness import arguments, output
from benchmarks.harness.result import SINGE
from benchmarks.model.contenders import PEERS
from benchmarks.model.measure import RowResult, measure, profile
from benchmarks.model.rows import ROWS, Row


def main(argv: Sequence[str] | None = None) -> int:
    options, rows = _parse(argv)
    on_gpu = options.device == "cuda"
    machine = output.describe_machine() if on_gpu else {"torch": str(torch.__version__)}
    machine["transformers"] = transformers.__version__
    names = [*(peer for peer in PEERS if peer in options.peers), SINGE]

    results = {}
    for row in rows:
        _start_afresh()
        results[row] = result = measure(row.job(options.device), names, options.device)
        output.report_cells(_cells(row, result, names))
        for name, error in result.failures.items():
            output.progress(f"{name} FAILED {error}")

    print(", ".join(f"{key} {value}" for key, value in machine.items()), end="\n\n")
    print(output.format_table([_cells(row, result, names) for row, result in results.items()]))
    figures_by_row = {row.name: _as_json(row, result) for row, result in results.items()}
    output.write_json(options.json, {**machine, "rows": figures_by_row})
    for row, result in results.items():
        if options.profile and SINGE in result.ms:
            print(f"\n{profile(row)}")
    return int(any(SINGE not in result.ms for result in results.values()))


def _start_afresh() -> None:
    """Nothing of the last row may count towards a peak."""
    stock_and_patched.cache_clear()
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=PEERS,
        help="what to time beside singe (default: all); compiled is stock under torch.compile",
    )
    arguments.add_json(parser, "model")
    return arguments.parse_for_models(parser, argv, {row.name: row for row in ROWS}, "sdpa.*")


def _cells(row: Row, result: RowResult, names: Sequence[str]) -> dict[str, str]:
    def cell(name: str) -> str:
        return f"{result.ms[name]:.1f} ({result.gib[name]:.2f})" if name in result.ms else "-"

    figures = {f"{name} ms (GiB)": cell(name) for name in names}
    return {"step": row.name, **figures, "verdict": _verdict(row, result)}


def _verdict(row: Row, result: RowResult) -> str:
    if SINGE not in result.ms:
        return "FAILED"
    if SINGE not in result.relative_error:
        return "unchecked, since no peer ran"
    verdicts = result.verdicts(row)
    unjudged = len(row.targets) - len(verdicts)
    note = f" ({unjudged} of {len(row.targets)} targets lack a peer)" if unjudged else ""
    return output.format_verdicts(verdicts) + note


def _as_json(row: Row, result: RowResult) -> dict[str, object]:
    verdicts = [dataclasses.asdict(verdict) for verdict in result.verdicts(row)]
    return {**dataclasses.asdict(result), "verdicts": verdicts}


if __name__ == "__main__":
    sys.exit(main())
