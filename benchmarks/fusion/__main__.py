"""Checks and times fused functions, forward and backward. The exit status is 1 if any failed."""

import argparse
import functools
import sys
from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.backward import measure as backward
from benchmarks.fusion.workloads import WORKLOADS
from benchmarks.harness import arguments, inductor, output, targets, timing
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.measure import measure, precompile, small_add
from benchmarks.harness.result import EAGER, HOST_BASELINE, SINGE, Result

_MAX_TIMES_ADD = 3.0


def run_once(name: str, contender: str, differentiates: bool) -> None:
    """A job for `inductor.warm_cache`."""
    case = WORKLOADS[name].case
    if differentiates:
        backward.run_case(case, contender)
    else:
        CONTENDERS[contender](case.op)(*case.random_args())


def measure_forward(name: str, peers: Sequence[str]) -> Result:
    case = WORKLOADS[name].case
    result = measure(name, case, peers)
    if result.error is None:
        call = functools.partial(case.op.singe, *case.random_args())
        result.host_us = timing.host_times({SINGE: call, HOST_BASELINE: small_add()})
    return result


def judge(result: Result) -> list[targets.Verdict]:
    """A backward pass, which has no host time, has only to keep up with its peers."""
    verdicts = targets.judge_backward(result)
    if result.host_us:
        verdicts += [
            targets.at_least("speed", result.speed(), WORKLOADS[result.name].min_speed),
            targets.at_most("host/add", _times_add(result), _MAX_TIMES_ADD),
        ]
    return verdicts


def _times_add(result: Result) -> float:
    return result.host_us[SINGE] / result.host_us[HOST_BASELINE]


def cells(result: Result) -> dict[str, str]:
    if result.error is not None:
        return {"function": result.name, "targets": output.format_failure(result)}
    return {
        "function": result.name,
        **{name: f"{us:.1f}" for name, us in result.device_us.items()},
        "speed": f"{result.speed():.3f}",
        **({"host/add": f"{_times_add(result):.2f}"} if result.host_us else {}),
        "targets": output.format_verdicts(judge(result)),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fusion", description=__doc__)
    arguments.add_peers(parser)
    arguments.add_json(parser, "fusion")
    options, names = arguments.parse_with_patterns(
        parser, argv, {name: name for name in WORKLOADS}, "softmax.*"
    )
    machine = output.describe_machine()
    passes = [(name, False) for name in names]
    passes += [(name, True) for name in names if WORKLOADS[name].has_backward]

    output.progress(f"compiling {len(names)} functions")
    precompile(WORKLOADS[name].case for name in names)
    # singe's backward kernels are built there too, since a plan covers only the forward pass.
    inductor.warm_cache(
        [
            functools.partial(run_once, name, contender, differentiates)
            for contender in (*options.peers, SINGE)
            for name, differentiates in passes
            if contender != EAGER and (differentiates or contender != SINGE)
        ]
    )
    results = []
    for name, differentiates in passes:
        if differentiates:
            result: Result = backward.measure(
                f"{name} backward", WORKLOADS[name].case, options.peers
            )
        else:
            result = measure_forward(name, options.peers)
        results.append(result)
        output.report_cells(cells(result))

    print(f"{machine['gpu']}, torch {machine['torch']}\n\nDevice time in us")
    print(output.format_table(list(map(cells, results))))
    rows = [{**asdict(each), "verdicts": list(map(asdict, judge(each)))} for each in results]
    output.write_json(options.json, {**machine, "workloads": rows})
    return int(any(result.error for result in results))


if __name__ == "__main__":
    sys.exit(main())
