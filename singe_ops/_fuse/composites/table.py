"""Collects the composite functions, each with the dtype that it gives."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node
from singe_ops._program.graph import dtype_name

_F = TypeVar("_F", bound=Callable[..., Any])

# What becomes of integers: they are refused, give the default float dtype, or stay.
Integers = Literal["refused", "floated", "kept"]


class Composite(NamedTuple):
    function: Callable[..., Any]
    integers: Integers
    promoted: int | None  # how many of its first tensors decide the dtype, if not all

    def result_dtype(self, name: str, graph: Graph, tensors: Sequence[Node]) -> torch.dtype:
        result, *others = tensors[: self.promoted]
        for other in others:
            result = graph.apply("add", result, other)
        dtype = result.dtype
        if dtype.is_complex or (self.integers == "refused" and not dtype.is_floating_point):
            refuse(f"expected floating-point operands for {name}, but got {dtype_name(dtype)}")
        is_kept = dtype.is_floating_point or self.integers == "kept"
        return dtype if is_kept else torch.get_default_dtype()


COMPOSITES: dict[str, Composite] = {}


def composite(
    *synonyms: str, integers: Integers = "refused", promoted: int | None = None
) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        for name in (function.__name__, *synonyms):
            COMPOSITES[name] = Composite(function, integers, promoted)
        return function

    return register
