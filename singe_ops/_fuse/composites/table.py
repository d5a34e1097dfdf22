"""Collects the composite functions, each with the dtype that it gives."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from singe_ops._fuse.errors import refuse, require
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
    updated: tuple[str, ...]  # the parameters that it changes in place, and so gets as they are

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
    *synonyms: str,
    name: str | None = None,
    integers: Integers = "refused",
    promoted: int | None = None,
    updated: tuple[str, ...] = (),
) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        for each in (name or function.__name__, *synonyms):
            COMPOSITES[each] = Composite(function, integers, promoted, updated)
        return function

    return register


class Losses(NamedTuple):
    each: Tensor
    weights: Tensor | None  # one for each loss, if a mean is to divide by their sum


def loss(promoted: int | None = None) -> Callable[[_F], _F]:
    """Registers a function that gives each loss, with the keywords that reduce them."""

    def register(function: _F) -> _F:
        def reduced(*args: Any, **options: Any) -> Tensor:
            reduction = options.pop("reduction", "mean")
            if (options.pop("size_average", None), options.pop("reduce", None)) != (None, None):
                refuse("cannot fuse a loss with `size_average` or `reduce`; use `reduction`")
            result = function(*args, **options)
            each, weights = result if isinstance(result, Losses) else Losses(result, None)
            if reduction == "batchmean" and function.__name__ == "kl_div":
                return each.sum() / args[0].shape[0] if args[0].ndim else each.sum()
            if reduction == "mean":
                return (each if weights is None else each / weights.to(each.dtype).mean()).mean()
            require(reduction in ("none", "sum"), "reduction 'none', 'mean' or 'sum'", ValueError)
            return each.sum() if reduction == "sum" else each

        own, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        names = ("reduction", "size_average", "reduce")
        added = [inspect.Parameter(name, keyword, default=None) for name in names]
        vars(reduced)["__signature__"] = own.replace(parameters=[*own.parameters.values(), *added])
        composite(name=function.__name__, promoted=promoted)(reduced)
        return function

    return register
