"""Programs, which fused functions and all derivatives of arithmetic are."""

import dataclasses
from collections.abc import Sequence, Set

import torch
from torch import Tensor

from singe_ops._ops.overloads import ops
from singe_ops._program import Program, parse
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.linearity import is_linear_in
from singe_ops._torch.distributed.merges import SEARCHES, Reduction
from singe_ops._torch.distributed.signature import (
    Condition,
    Label,
    Labels,
    Rule,
    Signature,
    label_of,
    labels_of,
    never,
)


def _fused(call: Call, results: Sequence[Tensor]) -> Signature:
    program, tensors = parse(call["program"]), call["tensors"]
    labels: list[Labels] = [labels_of(result.shape) for result in results]
    reductions: dict[int, Reduction] = {}
    whole: list[Label] = []
    for index, output in enumerate(program.outputs):
        shapes = (tensors[read].shape for read in output.reads.tensors)
        shape = torch.broadcast_shapes(*shapes)  # type: ignore[no-untyped-call]
        whole += [label_of(call["numbers"][read], len(shape)) for read in output.reads.positions]
        whole += [-1] if output.reads.rows else []
        if output.reduction:
            reduction = reductions[index] = Reduction(
                output.reduction,
                shape,
                call["dim"],
                call["keepdim"],
                results[index].dtype,
                output.order,
            )
            labels[index] = reduction.result_labels()
            whole += [] if _can_merge(reduction, call, program, index) else reduction.reduced

    conditions: dict[Label, Condition] = {}
    for reduction in reductions.values():
        conditions |= reduction.conditions()

    def is_linear(operands: Set[int]) -> bool:
        dtypes = [tensors[index].dtype for index in operands]
        reduces_linearly = all(reduction.is_linear for reduction in reductions.values())
        return reduces_linearly and is_linear_in(program, operands, dtypes)

    return Signature(
        operands=[labels_of(tensor.shape) for tensor in tensors],
        results=labels,
        conditions=conditions | dict.fromkeys(whole, never),
        is_linear=is_linear,
        merges={index: reduction.merge() for index, reduction in reductions.items()},
    )


def _can_merge(reduction: Reduction, call: Call, program: Program, index: int) -> bool:
    """A search would need values that are no output, and a truncated share has lost too much."""
    if reduction.name in SEARCHES:
        return False
    if reduction.dtype.is_floating_point:
        return True
    arguments = (call[name] for name in ("tensors", "numbers", "dim", "keepdim"))
    text = program.text_with(dataclasses.replace(output, dtype=None) for output in program.outputs)
    natural: list[Tensor] = ops.fused.default(text, *arguments)
    return natural[index].dtype == reduction.dtype


RULES: dict[str, Rule] = {"fused": _fused, "fused_": _fused}
