"""Runs the workload on a GPU, and notes how long each step waits for the compiler."""

import time
from collections.abc import Iterable

import torch

from benchmarks.harness.case import map_tensors
from benchmarks.stalls.count import train
from benchmarks.stalls.workload import OPS, Batch
from singe_ops import _native


def stall_seconds(batches: Iterable[Batch], backward: bool) -> list[float]:
    """For each step, the host's time in the calls that compiled a kernel."""
    return [sum(_stall_seconds(name, batch, backward) for name in OPS) for batch in batches]


def _stall_seconds(name: str, batch: Batch, backward: bool) -> float:
    case = OPS[name](batch)
    args = map_tensors(lambda layout: torch.zeros_like(layout, device="cuda"), case.args)
    torch.cuda.synchronize()
    before, start = _native.kernel_counts().compiled, time.perf_counter()
    if backward:
        train(case, args)
    else:
        case.op.singe(*args)
    seconds = time.perf_counter() - start
    return seconds if _native.kernel_counts().compiled > before else 0.0
