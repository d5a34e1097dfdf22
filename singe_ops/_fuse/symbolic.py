"""Rewrites a call's numbers into the forms that torch.compile and torch.export can hold.

Both rewrites pass some numbers as 0-d tensors on the host, which a kernel takes as parameters.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.host import unary
from singe_ops._fuse.trace import Trace
from singe_ops._ops.overloads import symbolic_tensor
from singe_ops._program.graph import Node
from singe_ops._program.text import read

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)


def for_compile(trace: Trace, slots: list[Any]) -> Trace:
    """A trace that does the same without a recompilation for each learning rate."""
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
        return symbolic_tensor(slots[slot])

    symbolic = [slot for slot in trace.numbers if isinstance(slots[slot], torch.SymFloat)]
    return _with_tensors(trace, slots, {slot: as_tensor(slot) for slot in symbolic})


def for_export(trace: Trace, slots: list[Any]) -> Trace:
    """A trace that does the same and can be saved: its numbers are plain floats, at least one.

    Export cannot save a list of scalars that is empty or mixed, nor load a symbolic one.
    """
    if not trace.program:
        return trace
    tensors = {
        slot: torch.scalar_tensor(slots[slot], dtype=node.dtype, device="cpu")
        for slot, node in zip(trace.numbers, trace.program.numbers, strict=True)
        if type(slots[slot]) is not float
    }
    trace = _with_tensors(trace, slots, tensors)
    if trace.numbers or not trace.program:
        return trace
    unread = Node("number", (), torch.float64)
    program = dataclasses.replace(trace.program, nodes=(*trace.program.nodes, unread))
    slots.append(0.0)
    return dataclasses.replace(trace, program=program, numbers=(len(slots) - 1,))


def _with_tensors(trace: Trace, slots: list[Any], tensors: dict[int, Tensor]) -> Trace:
    """A trace that reads `tensors`, appended to `slots`, for the numbers that are their keys."""
    if not tensors:
        return trace
    # Once every conversion is explicit, the kind of an input no longer affects any dtype.
    explicit = read(trace.text)
    scalars, tensor_slots = {}, []
    for node, slot in zip(explicit.nodes, trace.inputs, strict=False):
        if slot in tensors:
            scalars[node] = Node("scalar", (), node.dtype)
            tensor_slots.append(len(slots))
            slots.append(tensors[slot])
        elif slot in trace.tensors:
            tensor_slots.append(slot)
    return dataclasses.replace(
        trace,
        program=explicit.replacing(scalars),
        tensors=tuple(tensor_slots),
        numbers=tuple(slot for slot in trace.numbers if slot not in tensors),
    )
