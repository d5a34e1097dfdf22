"""Rewrites a call's numbers into the forms that torch.compile and torch.export can hold.

Both rewrites pass some numbers as 0-d tensors on the host, which a kernel takes as parameters.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.host import unary
from singe_ops._fuse.trace import Call, Trace
from singe_ops._ops.overloads import symbolic_tensor
from singe_ops._program.graph import Node, Output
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

    def rewrite(call: Call) -> Call:
        symbolic = [slot for slot in call.numbers if isinstance(slots[slot], torch.SymFloat)]
        tensors = {i: as_tensor(slot) for i, slot in enumerate(call.operands) if slot in symbolic}
        return _with_tensors(call, slots, tensors)

    return _with_calls(trace, rewrite)


def for_export(trace: Trace, slots: list[Any]) -> Trace:
    """A trace that does the same and can be saved: its numbers are plain floats, at least one.

    Export cannot save a list of scalars that is empty or mixed, nor load a symbolic one.
    """

    def as_tensor(node: Node, number: Any) -> Tensor:
        if node.operation != "iota":
            return torch.scalar_tensor(number, dtype=node.dtype, device="cpu")
        device = max((slots[slot] for slot in trace.touched), key=lambda x: x.ndim).device
        return torch.arange(number, device=device).view(-1, *[1] * (-node.dims[0] - 1))

    def rewrite(call: Call) -> Call:
        inputs = enumerate(zip(call.program.nodes, call.operands, strict=False))
        tensors = {
            index: as_tensor(node, slots[slot])
            for index, (node, slot) in inputs
            if node.takes_number and type(slots[slot]) is not float
        }
        call = _with_tensors(call, slots, tensors)
        if call.numbers:
            return call
        nodes, count = call.program.nodes, len(call.operands)
        nodes = (*nodes[:count], Node("number", (), torch.float64), *nodes[count:])
        slots.append(0.0)
        program = dataclasses.replace(call.program, nodes=nodes)
        return Call(program, (*call.operands, len(slots) - 1), call.targets)

    trace = _with_calls(trace, rewrite)
    call = trace.call
    if not call or len(call.program.outputs) > len(trace.destinations):
        return trace
    # Nor can it load an op that returns an empty list, so mere updates return a number too.
    number = next(node for node in call.program.nodes if node.takes_number)
    program = dataclasses.replace(call.program, outputs=(*call.program.outputs, Output(number)))
    return dataclasses.replace(trace, call=Call(program, call.operands, call.targets))


def _with_calls(trace: Trace, rewrite: Callable[[Call], Call]) -> Trace:
    before = tuple(rewrite(step) if isinstance(step, Call) else step for step in trace.before)
    return dataclasses.replace(trace, before=before, call=trace.call and rewrite(trace.call))


def _with_tensors(call: Call, slots: list[Any], tensors: dict[int, Tensor]) -> Call:
    """A call that reads `tensors`, appended to `slots`, for the inputs that their keys count to."""
    if not tensors:
        return call
    # Once every conversion is explicit, the kind of an input no longer affects any dtype.
    explicit = read(call.text)
    replacements, inputs = {}, list(call.operands)
    for index, tensor in tensors.items():
        node = explicit.nodes[index]
        replacements[node] = Node("tensor" if tensor.ndim else "scalar", (), node.dtype)
        inputs[index] = len(slots)
        slots.append(tensor)
    return Call(explicit.replacing(replacements), tuple(inputs), call.targets)
