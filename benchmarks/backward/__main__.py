"""Checks and times backward passes. The exit status is 1 if any raised or was wrong."""

import argparse
import functools
import sys
from collections.abc import Sequence

from benchmarks.backward import report
from benchmarks.backward.measure import measure, profile, run_once
from benchmarks.backward.passes import is_differentiable
from benchmarks.harness import arguments, inductor, output
from benchmarks.harness.result import SINGE
from benchmarks.harness.workloads import WORKLOADS, Large


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backward", description=__doc__)
    arguments.add_peers(parser)
    arguments.add_json(parser, "backward")
    differentiable = {
        name: workload
        for name, workload in WORKLOADS.items()
        if isinstance(workload, Large) and is_differentiable(workload.case)
    }
    options, selected = arguments.parse_with_patterns(parser, argv, differentiable, "concat.*")
    machine = output.describe_machine()

    output.progress(f"compiling {len(selected)} workloads")
    # singe's kernels are built there too, since a plan covers only the forward pass.
    inductor.warm_cache(
        [
            functools.partial(run_once, workload.name, contender)
            for contender in (*options.peers, SINGE)
            for workload in selected
        ]
    )
    results = []
    for workload in selected:
        results.append(measure(workload.name, workload.case, options.peers))
        output.report_cells(report.cells(results[-1]))
    for workload, result in zip(selected, results, strict=True):
        if result.device_us.get(SINGE) and result.error is None:
            profile(result, workload.case)

    print(f"{machine['gpu']}, torch {machine['torch']}\n\n{report.as_text(results)}")
    output.write_json(options.json, {**machine, **report.as_json(results)})
    return int(any(result.error for result in results))


if __name__ == "__main__":
    sys.exit(main())
