"""Says a call of an op again as a call of `singe::fused`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from singe_ops._program.graph import Program
from singe_ops._program.text import read
from singe_ops._unobserved import unobserved


class Lowered(NamedTuple):
    """The arguments of `singe::fused`. Its first outputs are what the op's destinations get."""

    text: str
    tensors: list[Tensor]
    numbers: list[Any]

    @property
    def program(self) -> Program:
        return read(self.text)


def is_program(op: Any) -> bool:
    return _lowering_of(op) is not None


def lower(op: Any, /, *args: Any, **kwargs: Any) -> Lowered:
    """For an overload that `is_program`. It does not check that the tensors broadcast."""
    originals: dict[int, Tensor] = {}

    def meta_copy(x: Tensor) -> Tensor:
        copy = torch.empty(x.shape, dtype=x.dtype, device="meta")
        originals[id(copy)] = x
        return copy

    def run() -> Lowered:
        meta_args, meta_kwargs = pytree.tree_map_only(Tensor, meta_copy, (args, kwargs))
        text, tensors, numbers = _lowering_of(op)(*meta_args, **meta_kwargs)
        return Lowered(text, [originals[id(x)] for x in tensors], numbers)

    return unobserved(run)


@functools.cache
def _lowering_of(op: Any) -> Any:
    name = unobserved(torch.ops._singe.lowering_of, op.name().removeprefix("singe::"))
    return name and getattr(torch.ops._singe_lowered, name).default
