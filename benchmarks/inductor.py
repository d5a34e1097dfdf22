"""The Inductor peer: `torch.compile` of a workload's eager expression."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.case import Function
from benchmarks.workloads import WORKLOADS

# A CUDA context, the largest workload, and the copies that autotuning makes of it.
_GPU_BYTES_PER_WORKER = 5 << 30
# Starting a worker costs about as much as compiling this many workloads.
_MIN_WORKLOADS_TO_WARM = 4


def compiled(function: Function) -> Function:
    """`function` under Inductor. Functions returned earlier must not be called again."""
    from torch._inductor import config  # Takes seconds, which a run without this peer is spared.

    # A pool of compile workers starting up would disturb the host timings.
    config.compile_threads = 1
    # Tunings made while `warm_cache`'s workers compete for the GPU would be unfair to Inductor.
    config.autotune_local_cache = False
    # Workloads of one op share a code object, and would add up to Dynamo's recompile limit.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def warm_cache(names: Sequence[str]) -> None:
    """Compiles the named workloads in parallel processes, into Inductor's disk cache."""
    workers = min(
        len(names),
        len(os.sched_getaffinity(0)),
        torch.cuda.get_device_properties().total_memory // _GPU_BYTES_PER_WORKER,
    )
    if len(names) < _MIN_WORKLOADS_TO_WARM or workers < 2:
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for name in names:
            # Outcomes are dropped: an error recurs, and is reported, when its workload is timed.
            pool.submit(_compile_workload, name)


def _compile_workload(name: str) -> None:
    case = WORKLOADS[name].case
    compiled(case.op.eager)(*case.random_args())
    torch.cuda.empty_cache()
