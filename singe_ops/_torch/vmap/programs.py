"""The batching rules of `singe::fused` and `singe::fused_`, and so of every derivative.

Dims count from the front of each output, whose rank is that of the inputs that it depends on. So
outputs share a call if they have one rank, and either all or none of them are batched. Those that
do not would not have shared a launch either.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from singe_ops._ops.movement import copy_, materialize
from singe_ops._ops.overloads import ops
from singe_ops._program import parse
from singe_ops._torch.vmap.call import Call, stacked_dim


class _Group(NamedTuple):
    is_batched: bool
    rank: int


def fused(call: Call) -> list[Tensor]:
    results: dict[int, Tensor] = {}
    for group, indices in _groups(call).items():
        outputs = ops.fused.default(**_arguments(call, group, indices))
        for index, output in zip(indices, outputs, strict=True):
            results[index] = (
                call.batched(output, call.shapes[index]) if group.is_batched else output
            )
    return [results[index] for index in range(len(results))]


def fused_(call: Call) -> list[Tensor]:
    (group, indices), *others = _groups(call).items()
    # A batched tensor hides that it needs a gradient, so `fuse` could not keep it from this op.
    stacks = (call.stacked(x) for x in (*call["updated"], *call["tensors"]))
    is_recorded = torch.is_grad_enabled() and any(stack.requires_grad for stack in stacks)
    if others or not group.is_batched or is_recorded:
        return _compute_then_write(call, is_recorded)
    updated = [call.destination(x, rank=1 if group.rank == 0 else 0) for x in call["updated"]]
    outputs = call.op(updated=updated, **_arguments(call, group, indices))
    return list(map(call.batched, outputs, call.shapes))


def _compute_then_write(call: Call, is_recorded: bool) -> list[Tensor]:
    arguments = dict(call.arguments)
    updated = arguments.pop("updated")
    if is_recorded:  # the backward pass needs the inputs as they were
        written = set(map(id, updated))
        arguments["tensors"] = [materialize(x) if id(x) in written else x for x in call["tensors"]]
    results: list[Tensor] = ops.fused.default(**arguments)
    writes = list(zip(updated, results, strict=False))
    for destination, result in writes:
        if call.is_batched(result):
            call.destination(destination)  # refuses before any of them is written
    for destination, result in writes:
        copy_(destination, result)
    return results[len(updated) :]


def _groups(call: Call) -> dict[_Group, list[int]]:
    """The indices of the outputs of each call to make."""
    groups: dict[_Group, list[int]] = {}
    for index, output in enumerate(parse(call["program"]).outputs):
        tensors = [call["tensors"][tensor] for tensor in output.reads.tensors]
        group = _Group(call.is_batched(tensors), max((x.dim() for x in tensors), default=0))
        groups.setdefault(group, []).append(index)
    return groups


def _arguments(call: Call, group: _Group, indices: list[int]) -> dict[str, Any]:
    """Those of `singe::fused` for some of the outputs."""
    program = parse(call["program"])
    outputs = [program.outputs[index] for index in indices]
    # A 0-d sample gets a dim, or its row and its last dim would be the batch.
    rank = max(group.rank, 1)
    tensors = [call.operand(x, rank) if call.is_batched(x) else x for x in call["tensors"]]
    numbers, dims, keepdim = list(call["numbers"]), call["dim"], call["keepdim"]
    if group.is_batched:
        for index in frozenset().union(*(output.reads.positions for output in outputs)):
            numbers[index] = stacked_dim(numbers[index], rank)
        if any(output.reduction for output in outputs):
            dims = [stacked_dim(dim, rank) for dim in (range(rank) if dims is None else dims)]
            keepdim = keepdim or group.rank == 0
    return {
        "program": program.text_with(outputs),
        "tensors": tensors,
        "numbers": numbers,
        "dim": dims,
        "keepdim": keepdim,
    }
