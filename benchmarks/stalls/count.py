"""Asks the planner which kernels the workload needs, with no need for a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

import singe_ops
from benchmarks.backward import passes
from benchmarks.harness.case import Case
from benchmarks.stalls.workload import OPS, Batch
from singe_ops._plan import gpu_named
from singe_ops._unobserved import restoring


@dataclass
class Kernels:
    """Sources, since each distinct one is compiled once."""

    forward: set[str] = field(default_factory=set)
    with_backward: set[str] = field(default_factory=set)


def kernels_by_op(batches: Iterable[Batch], arch: str) -> dict[str, Kernels]:
    """Also has the row "all", in which a kernel that several ops share counts once."""
    found = {name: Kernels() for name in [*OPS, "all"]}
    for batch in batches:
        for name, case_of in OPS.items():
            case = case_of(batch)
            plan = singe_ops.plan(case.op.singe, *case.args, arch=arch)
            forward = {launch.source for launch in plan.launches}
            with_backward = forward | _training_sources(case, arch)
            for kernels in (found[name], found["all"]):
                kernels.forward |= forward
                kernels.with_backward |= with_backward
    return found


def _training_sources(case: Case, arch: str) -> set[str]:
    """`plan` covers only the forward pass, so this runs autograd under the same planner."""

    def run() -> set[str]:
        torch.ops._singe.begin_plan(*gpu_named(arch))
        train(case, case.args)
        return {launch["source"] for launch in torch.ops._singe.end_plan(False)}

    return restoring(lambda: torch.ops._singe.end_plan(False), run)


def train(case: Case, args: tuple[object, ...]) -> None:
    """The forward pass, and the backward pass if the op has one."""
    outputs, leaves = passes.record_forward(case, case.op.singe, args)
    if outputs[0].requires_grad:
        torch.autograd.grad(outputs, leaves, [torch.empty_like(output) for output in outputs])
