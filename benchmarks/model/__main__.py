"""Times a Llama's prefill and training steps. The exit status is 1 if singe failed."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

import torch
import transformers

from benchmarks.harness import arguments, output
from benchmarks.harness.result import SINGE
from benchmarks.model.contenders import FULL_SIZE, PATCHES, STOCK, TINY, Contender, build_llama
from benchmarks.model.measure import RowResult, measure, profile
from benchmarks.model.rows import ROWS, Row


def main(argv: Sequence[str] | None = None) -> int:
    options, rows = _parse(argv)
    on_gpu = options.device == "cuda"
    machine = output.describe_machine() if on_gpu else {"torch": str(torch.__version__)}
    machine["transformers"] = transformers.__version__
    if not on_gpu:
        rows = [row.tiny() for row in rows]

    stock = build_llama(FULL_SIZE if on_gpu else TINY, torch.device(options.device))
    contenders = {STOCK: Contender(stock)}
    for name, prepare in PATCHES.items():
        try:
            contenders[name] = prepare(stock)
        except Exception as error:
            output.progress(f"going on without {name}: {type(error).__name__}: {error}")

    results = {}
    for row in rows:
        results[row] = result = measure(row, contenders)
        figures = [f"{name} {ms:.2f} ms" for name, ms in result.ms.items()]
        failures = [f"{name} FAILED {error}" for name, error in result.failures.items()]
        output.progress(f"{row.name}: {', '.join([*figures, *failures])}")

    print(", ".join(f"{key} {value}" for key, value in machine.items()), end="\n\n")
    print(output.format_table([_cells(row, result) for row, result in results.items()]))
    figures_by_row = {row.name: _as_json(row, result) for row, result in results.items()}
    output.write_json(options.json, {**machine, "rows": figures_by_row})
    for row, result in results.items():
        if options.profile and SINGE in result.ms:
            print(f"\n{profile(row, contenders[SINGE])}")
    return int(any(SINGE not in result.ms for result in results.values()))


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu runs a tiny model, to try the benchmark itself",
    )
    parser.add_argument("--profile", action="store_true", help="list the kernels of singe's steps")
    arguments.add_json(parser, "model")
    named = {row.name: row for row in ROWS}
    options, rows = arguments.parse_with_patterns(parser, argv, named, "sdpa.*")
    if options.profile and options.device != "cuda":
        parser.error("--profile needs --device cuda")
    return options, rows


def _cells(row: Row, result: RowResult) -> dict[str, str]:
    def cell(figure: float | None) -> str:
        return f"{figure:.2f}" if figure else "-"

    names = [STOCK, *PATCHES]
    return {
        "step": row.name,
        **{f"{name} ms": cell(result.ms.get(name)) for name in names},
        "speedup": cell(result.speedup(STOCK)),
        "target": cell(row.min_speedup),
        **{f"{name} GiB": cell(result.peak_gib.get(name)) for name in names},
        "verdict": _verdict(row, result),
    }


def _verdict(row: Row, result: RowResult) -> str:
    if SINGE not in result.ms:
        return "FAILED"
    verdicts = result.verdicts(row)
    is_complete = len(verdicts) == 1 + row.must_beat_liger
    return output.format_verdicts(verdicts) + ("" if is_complete else " (a rival did not run)")


def _as_json(row: Row, result: RowResult) -> dict[str, object]:
    verdicts = [dataclasses.asdict(verdict) for verdict in result.verdicts(row)]
    return {**dataclasses.asdict(result), "verdicts": verdicts}


if __name__ == "__main__":
    # The patch keeps prefill from cuDNN, so all contenders get the same attention kernel.
    torch.backends.cuda.enable_cudnn_sdp(False)
    sys.exit(main())
