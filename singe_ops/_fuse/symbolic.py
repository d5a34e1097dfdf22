"""Passes symbolic floats to a program as 0-d tensors.

torch.compile fixes the value of any float that reaches a custom op, and so would recompile for each
learning rate. It keeps a float symbolic only if tensor arithmetic is all that is done with it.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.graph import unobserved
from singe_ops._fuse.host import unary
from singe_ops._fuse.trace import Trace

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)


def with_numbers_as_tensors(trace: Trace, slots: list[Any]) -> Trace:
    """A trace that does the same. Appends to `slots` the tensors that it takes."""
    symbolic = [slot for slot in trace.numbers if isinstance(slots[slot], torch.SymFloat)]
    if not symbolic:
        return trace
    steps = {step.target: step for step in trace.host.steps}

    def as_tensor(slot: int) -> Any:
        step = steps.get(slot)
        if not isinstance(slots[slot], (torch.SymFloat, torch.SymInt)):
            return slots[slot]
        if step and isinstance(slots[slot], torch.SymFloat):
            if step.function in _ARITHMETIC:
                return step.function(as_tensor(step.first), as_tensor(step.second))
            if step.function is unary and hasattr(Tensor, slots[step.second].__name__):
                return getattr(Tensor, slots[step.second].__name__)(as_tensor(step.first))
        return torch.ones((), dtype=torch.float64, device="cpu") * slots[slot]

    # Once every conversion is explicit, the kind of an input no longer affects any dtype.
    with unobserved():
        header, *lines = torch.ops._singe.check_program(trace.program).splitlines(keepends=True)
    tensors = []
    for position, slot in enumerate(trace.inputs):
        if slot in symbolic:
            lines[position] = lines[position].replace("number", "scalar")
            tensors.append(len(slots))
            slots.append(as_tensor(slot))
        elif slot in trace.tensors:
            tensors.append(slot)
    return dataclasses.replace(
        trace,
        program="".join([header, *lines]),
        tensors=tuple(tensors),
        numbers=tuple(slot for slot in trace.numbers if slot not in symbolic),
    )
