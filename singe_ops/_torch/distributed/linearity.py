"""Whether a program may run on each rank's term of a sum."""

import enum
from collections.abc import Sequence, Set

import torch

from singe_ops._program import Program, Value
from singe_ops._torch.distributed.signature import holds_terms


class _Dependence(enum.Enum):
    """Of a value on some of the inputs."""

    NONE = enum.auto()
    ZERO = enum.auto()  # the constant, which is both independent and linear
    LINEAR = enum.auto()
    OTHER = enum.auto()


_INDEPENDENT = {_Dependence.NONE, _Dependence.ZERO}
_LINEAR = {_Dependence.LINEAR, _Dependence.ZERO}

# The sets of arguments in which an operation is linear, while the others stand still.
_LINEAR_ARGUMENTS: dict[str, Sequence[set[int]]] = {
    **dict.fromkeys(("neg", "cast", "row_sum", "div"), ({0},)),
    **dict.fromkeys(("add", "sub", "add_scaled", "sub_scaled"), ({0, 1},)),
    "mul": ({0}, {1}),
    "fma": ({0, 2}, {1, 2}),
    "where": ({1, 2},),
    "masked_fill": ({0, 2},),
}


def is_linear_in(program: Program, tensors: Set[int], dtypes: Sequence[torch.dtype]) -> bool:
    """Whether each output is linear, up to its reduction, in `tensors` of these `dtypes`."""
    known: list[_Dependence] = []
    for value in program.values:
        known.append(_dependence(value, [known[index] for index in value.arguments], tensors))
        is_converted = value.operation == "cast" and known[-1] is _Dependence.LINEAR
        if is_converted and not holds_terms(getattr(torch, value.words[0]), dtypes):
            return False
    return all(known[output.value] is _Dependence.LINEAR for output in program.outputs)


def _dependence(value: Value, arguments: Sequence[_Dependence], tensors: Set[int]) -> _Dependence:
    if value.operation == "constant" and float(value.words[1]) == 0:
        return _Dependence.ZERO
    if value.operation == "cast" and arguments[0] is _Dependence.ZERO:
        return _Dependence.ZERO
    if value.reads.tensors.isdisjoint(tensors):
        return _Dependence.NONE
    is_linear = not arguments or any(
        all(kind in (_LINEAR if i in moving else _INDEPENDENT) for i, kind in enumerate(arguments))
        for moving in _LINEAR_ARGUMENTS.get(value.operation, ())
    )
    return _Dependence.LINEAR if is_linear else _Dependence.OTHER
