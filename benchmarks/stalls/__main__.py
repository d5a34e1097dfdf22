"""Counts the kernels that eleven common ops compile over batches of random size and length.

On a GPU it also runs the batches from an empty cache, and times the steps that wait for a compile.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence

import torch

from benchmarks.harness import arguments, output
from benchmarks.stalls import count, measure, workload

_FIRST_STEPS = 100


def _time_steps(steps: int, backward: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as cache_dir:
        os.environ["SINGE_CACHE_DIR"] = cache_dir
        return measure.stall_seconds(workload.batches(steps), backward)


def _describe_stalls(seconds: Sequence[float]) -> str:
    early = seconds[:_FIRST_STEPS]
    return (
        f"{sum(map(bool, seconds))} of {len(seconds)} steps stalled, and {sum(map(bool, early))} "
        f"of the first {len(early)}: {sum(seconds):.1f} s in all, and at most {max(seconds):.2f} s"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("--steps", type=arguments.positive_int, default=workload.STEPS)
    parser.add_argument("--arch", default="sm_90", help="to count for (default: sm_90, an H100)")
    parser.add_argument("--backward", action="store_true", help="time the backward passes too")
    arguments.add_json(parser, "stalls")
    options = parser.parse_args(argv)

    found = count.kernels_by_op(workload.batches(options.steps), options.arch)
    counts = {name: (len(k.forward), len(k.with_backward)) for name, k in found.items()}
    rows = [
        {"op": name, "forward": str(forward), "with backward": str(both), "": ""}
        for name, (forward, both) in counts.items()
    ]
    print(f"Distinct kernels over {options.steps} batches on {options.arch}\n")
    print(output.format_table(rows))
    document: dict[str, object] = {"arch": options.arch, "kernels": counts}
    if torch.cuda.is_available():
        machine, seconds = output.describe_machine(), _time_steps(options.steps, options.backward)
        print(f"\n{machine['gpu']}: {_describe_stalls(seconds)}")
        document |= {**machine, "backward": options.backward, "stall_seconds": seconds}
    output.write_json(options.json, document)


if __name__ == "__main__":
    main()
