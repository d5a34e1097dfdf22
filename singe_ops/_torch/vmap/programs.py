"""The batching rule of every op that is a program, and so of every derivative.

A program's dims count from the end, and it states how each input promotes, whatever its rank. So it
runs unchanged on a batch that lies in front of all of its dims.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from singe_ops._ops.movement import copy_, materialize
from singe_ops._ops.overloads import ops
from singe_ops._program.graph import Program
from singe_ops._program.lowering import lower
from singe_ops._torch.vmap.call import Call


def run(call: Call) -> Any:
    results = _results(call)
    if call.op._schema.returns[0].type.kind() == "ListType":
        return results[len(call.destinations) :]
    return results[0] if len(results) == 1 else tuple(results)


def _results(call: Call) -> list[Tensor]:
    """The destinations, and then the new tensors."""
    text, tensors, numbers = lowered = lower(call.op, **call.arguments)
    program, written = lowered.program, call.destinations
    rank = max(_rank_of(program), *(x.dim() for x in tensors))
    is_batched = _batched_outputs(program, list(map(call.is_batched, tensors)))
    # This refuses a destination before any of them is written.
    destinations = [
        call.destination(x, rank - len(output.squeezed)) if batched else x
        for x, output, batched in zip(written, program.outputs, is_batched, strict=False)
    ]
    is_recorded = bool(written) and _is_recorded(call, [*written, *tensors])
    if is_recorded:  # the backward pass needs the inputs as they were
        tensors = [materialize(x) if any(x is y for y in written) else x for x in tensors]
    stacks = [call.operand(x, rank) if call.is_batched(x) else x for x in tensors]
    if written and not is_recorded and not call.is_batched(destinations):
        outputs = ops.fused_.default(text, destinations, stacks, numbers)
    else:
        outputs = ops.fused.default(text, stacks, numbers)
        for destination in destinations:
            copy_(destination, outputs.pop(0))
    shapes = call.shapes[len(call.shapes) - len(outputs) :]
    new = zip(outputs, shapes, is_batched[len(written) :], strict=True)
    return [*written, *(call.batched(x, shape) if batched else x for x, shape, batched in new)]


def _rank_of(program: Program) -> int:
    """It may name dims that its tensors lack, which the batch must not be taken for."""
    named = [node.dims for node in program.nodes] + [output.squeezed for output in program.outputs]
    return max((-dim for dims in named for dim in dims), default=0)


def _batched_outputs(program: Program, inputs: list[bool]) -> list[bool]:
    batched = {node for node, is_batched in zip(program.tensors, inputs, strict=True) if is_batched}
    for node in program.nodes:
        if not batched.isdisjoint(node.arguments):
            batched.add(node)
    return [output.node in batched for output in program.outputs]


def _is_recorded(call: Call, tensors: list[Tensor]) -> bool:
    """`singe::fused_` has no derivative, and a batched tensor hides that it needs one."""
    return forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(call.stacked(x).requires_grad for x in tensors)
    )
