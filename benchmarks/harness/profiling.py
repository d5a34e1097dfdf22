"""The kernels that a piece of work launches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch._C._autograd import DeviceType


@dataclass(frozen=True)
class Kernel:
    """Its launches and their total time, in one run of the work."""

    name: str
    launches: float
    us: float


def kernels_of(work: Callable[[], object], runs: int = 1) -> list[Kernel]:
    """Longest first. Time everything else before this, since the profiler leaves launches slow."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(runs):
            work()
        torch.cuda.synchronize()
    kernels = [
        Kernel(event.key, event.count / runs, event.self_device_time_total / runs)
        for event in profiler.key_averages()
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]
    return sorted(kernels, key=lambda kernel: kernel.us, reverse=True)
