"""Asks the planner what a call would launch on a given GPU, with no need for one."""

import torch

from singe_ops._plan.dry_run import Gpu

EMULATED = Gpu(90, 2, 2 << 17, 2048)
H100 = Gpu(90, 132, 50 << 20, 2048)


def variants(function, sample, gpu):
    """The C++ types of the kernels that a call on meta tensors launches."""
    torch.ops._singe.begin_plan(*gpu)
    try:
        sample.apply(function)
    finally:
        launches = torch.ops._singe.end_plan(False)
    return [launch["variant"] for launch in launches]
