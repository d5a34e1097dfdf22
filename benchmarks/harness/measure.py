"""Takes a case from its description to its figures: compile, check, time."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

import singe_ops
from benchmarks.harness import inductor, ops, timing
from benchmarks.harness.case import Case, meta
from benchmarks.harness.check import check
from benchmarks.harness.contenders import CHECKED, CONTENDERS
from benchmarks.harness.result import COMPILED, FLOOR, HOST_BASELINE, SINGE, Result
from benchmarks.harness.workloads import WORKLOADS


def precompile(cases: Iterable[Case]) -> None:
    """Builds the cases' kernels on all cores. An error here recurs, and is reported, later."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for case in cases:
            with contextlib.suppress(Exception):
                # Planning stays on this thread, since it may trace a fused function.
                pool.submit(singe_ops.plan(case.op.singe, *case.args).compile)


def run_once(workload: str, contender: str) -> None:
    """A job for `inductor.warm_cache`."""
    case = WORKLOADS[workload].case
    CONTENDERS[contender](case.op)(*case.random_args())


def measure(
    name: str,
    case: Case,
    peers: Sequence[str],
    *,
    host: bool = False,
    budget_us: float = timing.DEFAULT_BUDGET_US,
    floor_bytes: int | None = None,
) -> Result:
    """Checks the case, then times singe, the peers and the floor. Failure is part of the result.

    The floor moves `floor_bytes`, or else the case's distinct bytes.
    """
    result = Result(name, str(case), floor_bytes or case.nbytes)
    with result.recording_errors():
        contenders = {each: CONTENDERS[each](case.op) for each in (SINGE, *peers)}
        if COMPILED in contenders:
            result.kept_ops = inductor.kept_singe_ops(contenders[COMPILED], case.random_args())
        for contender, function in contenders.items():
            if contender in CHECKED:
                check(contender, function, case)

        sets = timing.input_sets(case)
        result.device_us[FLOOR] = timing.floor_time(result.nbytes, budget_us)
        for contender, function in contenders.items():
            result.device_us[contender] = timing.device_time(function, sets, budget_us)
        if host:
            calls = {key: functools.partial(call, *sets[0]) for key, call in contenders.items()}
            result.host_us = timing.host_times({**calls, HOST_BASELINE: small_add()})

        launches = singe_ops.plan(case.op.singe, *sets[0]).launches
        result.launches = [
            {
                "family": each.family,
                "grid": f"{each.blocks} x {each.threads}",
                "variant": each.variant,
            }
            for each in launches
        ]
    return result


def small_add() -> Callable[[], object]:
    row = meta(torch.bfloat16, 1, 4096)
    return functools.partial(torch.add, *ops.ADD.on(row, row).random_args())
