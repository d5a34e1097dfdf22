"""Draws whole jobs beside their peers, from the JSON of `benchmarks.generate` and `.model`."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from benchmarks.harness.result import SINGE

# From the name of a benchmark's row to the title of its panel.
JOBS = {
    "llama1b.1x512": "Llama 1B, a generated token",
    "sdpa.training": "Llama 1B, a training step",
    "lora.training": "Qwen3 0.6B, a LoRA step",
}
_LABELS = {"stock": "stock", "compiled": "torch.compile", "liger": "Liger", SINGE: "singe"}

# The background is transparent, so each colour has to show on both white and near black.
_INK, _ACCENT = "#7b838c", "#e8590c"
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    **dict.fromkeys(["text.color", "ytick.color"], _INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    # Text stays text, which keeps the file small, and element ids are the same in every run.
    "svg.fonttype": "none",
    "svg.hashsalt": "singe",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULTS.json")
    parser.add_argument("picture", type=Path, metavar="OUT.svg")
    options = parser.parse_args(argv)
    try:
        times = read_times([json.loads(path.read_text()) for path in options.results])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with matplotlib.style.context(["default", _STYLE]):
        figure = draw(times)
        figure.savefig(options.picture, transparent=True, metadata={"Date": None, "Creator": None})


def read_times(documents: Sequence[Any]) -> dict[str, dict[str, float]]:
    """Each job's ms by contender. Raises `ValueError` rather than leave a job out."""
    rows: dict[str, Any] = {}
    for document in documents:
        match document:
            case {"rows": dict(named)}:
                rows |= named
    times = {name: rows.get(name, {}).get("ms", {}) for name in JOBS}
    for name, ms in times.items():
        if SINGE not in ms or len(ms) < 2:
            raise ValueError(f"the results have no times of singe and a peer for {name}")
    return times


def draw(times: Mapping[str, Mapping[str, float]]) -> Figure:
    """A panel for each job, with a bar for each contender."""
    figure = Figure(figsize=(9, 1.9), layout="constrained")
    for axes, (name, ms) in zip(figure.subplots(1, len(times)), times.items(), strict=True):
        contenders = [each for each in reversed(_LABELS) if each in ms]
        bars = axes.barh(
            [_LABELS[each] for each in contenders],
            [ms[each] for each in contenders],
            color=[_ACCENT if each == SINGE else _INK for each in contenders],
        )
        axes.bar_label(bars, fmt="{:.3g} ms", padding=3)
        axes.set(xticks=[], xlim=(0, 1.4 * max(ms.values())), ylim=(-0.6, len(_LABELS) - 0.4))
        axes.set_title(JOBS[name], loc="left", size=10)
        axes.tick_params(length=0)
    return figure


if __name__ == "__main__":
    main()
