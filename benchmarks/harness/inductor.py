"""`torch.compile` as the benchmarks use it: set up for fair timings, and warmed on all cores."""

import multiprocessing
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

from benchmarks.harness.case import Args, Function

# A CUDA context, a large workload, and the copies that autotuning makes of it.
_GPU_BYTES_PER_WORKER = 4 << 30
# Starting a worker costs about as much as this many compilations.
_MIN_JOBS_TO_WARM = 4

# The parenthesis tells a call from the generated comments, which name ops too.
_SINGE_CALL = re.compile(r"torch\.ops\.singe\.(\w+)[.\w]*\(")


def compiled(function: Function, mode: str | None = None) -> Function:
    """`function` under Inductor, as one graph for fixed sizes."""
    from torch._inductor import config  # Takes seconds, which a run without Inductor is spared.

    # A pool of compile workers starting up would disturb the host timings.
    config.compile_threads = 1
    # Tunings made while `warm_cache`'s workers compete for the GPU would be unfair to Inductor.
    config.autotune_local_cache = False
    return torch.compile(function, dynamic=False, fullgraph=True, mode=mode)


def compiled_afresh(function: Function) -> Function:
    """As `compiled`, but every function that has been called so far loses its compiled code."""
    # Workloads of one op share a code object, and would add up to Dynamo's recompile limit.
    torch.compiler.reset()
    return compiled(function)


def kept_singe_ops(function: Function, args: Args) -> list[str]:
    """The singe ops that a compiled function still calls. Other functions lose their code."""
    from torch._inductor.utils import run_and_get_code

    _, modules = run_and_get_code(function, *args)
    if not modules:
        raise RuntimeError("Inductor generated no code")
    return sorted({name for module in modules for name in _SINGE_CALL.findall(module)})


def warm_cache(jobs: Sequence[Callable[[], object]]) -> None:
    """Runs picklable jobs in parallel processes, for what they leave in Inductor's disk cache."""
    workers = min(
        len(jobs),
        len(os.sched_getaffinity(0)),
        torch.cuda.get_device_properties().total_memory // _GPU_BYTES_PER_WORKER,
    )
    if len(jobs) < _MIN_JOBS_TO_WARM or workers < 2:
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context) as pool:
        for job in jobs:
            # Outcomes are dropped: an error recurs, and is reported, when its case is timed.
            pool.submit(_run_job, job)
        # A process's first compilation takes seconds longer, which this one can spend waiting.
        compiled(torch.neg)(torch.ones(8, device="cuda"))


def _run_job(job: Callable[[], object]) -> None:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    # Tunings are not kept, and timing them from many processes at once takes longer than compiling.
    with mock.patch.object(CachingAutotuner, "bench", return_value=1.0):
        job()
    torch.cuda.empty_cache()
