"""Draws the large workloads' speeds, from the JSON that `python -m benchmarks` writes."""

import argparse
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness.result import EAGER, FLOOR, INDUCTOR, SINGE

# For each workload, each contender's floor time over its device time.
Speeds = Mapping[str, Mapping[str, float]]

# The background is transparent, so each colour has to show on both white and near black.
_INK = "#7b838c"
_LABELS = {SINGE: "singe", INDUCTOR: "Inductor", EAGER: "eager torch"}
# Shapes differ too, for readers who cannot tell the colours apart.
_MARKERS: dict[str, dict[str, Any]] = {
    SINGE: {"color": "#e8590c", "marker": "o", "markersize": 5.5, "zorder": 4},
    INDUCTOR: {"color": "#2f81f7", "marker": "D", "markersize": 6.5, "fillstyle": "none"},
    EAGER: {"color": _INK, "marker": "s", "markersize": 4.5},
}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    # Text stays text, which keeps the file small, and element ids are the same in every run.
    "svg.fonttype": "none",
    "svg.hashsalt": "singe",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS.json")
    parser.add_argument("picture", type=Path, metavar="OUT.svg")
    options = parser.parse_args(argv)
    try:
        document = json.loads(options.results.read_text())
        speeds = read_speeds(document)
    except (OSError, ValueError) as error:
        parser.error(f"{options.results}: {error}")

    with matplotlib.style.context(["default", _STYLE]):
        figure = draw(speeds, f"{document['gpu']}, torch {document['torch'].partition('+')[0]}")
        figure.savefig(options.picture, transparent=True, metadata={"Date": None, "Creator": None})


def read_speeds(document: object) -> Speeds:
    """Raises `ValueError` rather than leave a workload or a contender out."""
    workloads = document.get("workloads", []) if isinstance(document, dict) else []
    large = [each for each in workloads if each.get("size") == "large"]
    if not large:
        raise ValueError("it holds no large workload")
    speeds = {}
    for workload in large:
        name, times = workload["name"], workload["device_us"]
        if missing := [contender for contender in _LABELS if contender not in times]:
            raise ValueError(f"{name} has no time for {' or '.join(missing)}")
        speeds[name] = {contender: times[FLOOR] / times[contender] for contender in _LABELS}
    return speeds


def draw(speeds: Speeds, machine: str) -> Figure:
    """A column for each workload, from eager torch's worst to its best."""
    names = sorted(speeds, key=lambda name: speeds[name][EAGER])
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    axes = figure.subplots()
    for contender, label in _LABELS.items():
        values = [speeds[name][contender] for name in names]
        legend = f"{label}, geomean {statistics.geometric_mean(values):.2f}"
        axes.plot(values, linestyle="none", label=legend, **_MARKERS[contender])

    _draw_scales(axes, names, top=max(max(each.values()) for each in speeds.values()))
    figure.legend(loc="outside upper center", ncols=len(_LABELS), frameon=False, handletextpad=0.1)
    axes.text(0.995, 0.03, machine, ha="right", size=8, transform=axes.transAxes)
    return figure


def _draw_scales(axes: Axes, names: Sequence[str], top: float) -> None:
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1])
    axes.set(xlim=(-0.7, len(names) - 0.3), ylim=(0, max(top, 1) + 0.06))
    axes.set_ylabel("share of memory speed")
    axes.tick_params(length=0)
    axes.tick_params("x", labelsize=8)
    axes.grid(color=_INK, alpha=0.2, linewidth=0.6)
    axes.axhline(1, color=_INK, linewidth=0.9, zorder=1)


if __name__ == "__main__":
    main()
