"""Checks and times the named workloads. The exit status is 1 if any raised or was wrong."""

import argparse
import functools
from collections.abc import Sequence

from benchmarks.forward import report
from benchmarks.forward.first_use import add_first_use
from benchmarks.harness import arguments, inductor, output, workloads
from benchmarks.harness.contenders import THROUGH_INDUCTOR
from benchmarks.harness.measure import measure, precompile, run_once


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    arguments.add_peers(parser)
    parser.add_argument(
        "--skip-first-use", action="store_true", help="do not time compiling and loading kernels"
    )
    arguments.add_json(parser, "workloads")
    options, selected = arguments.parse_with_patterns(parser, argv, workloads.WORKLOADS, "concat.*")
    machine = output.describe_machine()

    output.progress(f"compiling {len(selected)} workloads")
    precompile(workload.case for workload in selected)
    inductor.warm_cache(
        [
            functools.partial(run_once, workload.name, peer)
            for workload in selected
            for peer in options.peers
            if peer in THROUGH_INDUCTOR
        ]
    )

    results = []
    for workload in selected:
        is_small = isinstance(workload, workloads.Small)
        results.append(measure(workload.name, workload.case, options.peers, host=is_small))
        output.report_progress(len(results), len(selected), results[-1])

    opener = None
    if not options.skip_first_use:
        output.progress("timing first use in two fresh processes")
        opener = add_first_use(results)

    print(f"{machine['gpu']}, torch {machine['torch']}\n\n{report.as_text(results, opener)}")
    output.write_json(options.json, {**machine, **report.as_json(results, opener)})
    return int(any(result is not None and result.error for result in (*results, opener)))
