"""Functions that only move or hide elements."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.composites.table import composite
from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.shapes import wrapped


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, in a shape that broadcasts against `x`."""
    indices = torch.arange(x.shape[dim], device=x.device)
    return indices[(..., *[None] * (x.ndim - 1 - wrapped(dim, x.ndim)))]


def _listed(given: Sequence[Any]) -> Sequence[Any]:
    return given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given


@composite(integers="kept")
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    require(input.ndim >= 2, "at least 2 dims")
    return input.masked_fill(positions(input, -1) - positions(input, -2) > diagonal, 0)


@composite(integers="kept")
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    require(input.ndim >= 2, "at least 2 dims")
    return input.masked_fill(positions(input, -1) - positions(input, -2) < diagonal, 0)


@composite(integers="kept")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    require(input.ndim == vec2.ndim == 1, "two vectors")
    return input[:, None] * vec2


@composite(integers="kept")
def flip(input: Tensor, *given: Any, dims: Sequence[int] = ()) -> Tensor:
    flipped = [wrapped(dim, input.ndim) for dim in _listed(given) or dims]
    require(len(set(flipped)) == len(flipped), "each dim at most once")
    for dim in flipped if input.ndim else ():
        backwards = torch.arange(input.shape[dim] - 1, -1, -1, device=input.device)
        input = input.index_select(dim, backwards)
    return input


@composite(integers="kept")
def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    if not isinstance(repeats, int):
        refuse("cannot fuse `repeat_interleave` by a tensor, whose values decide a size")
    require(repeats >= 0, "repeats not to be negative")
    x, dim = (input.flatten(), 0) if dim is None else (input, wrapped(dim, input.ndim))
    copies = x.new_empty(repeats, *[1] * (x.ndim - dim - 1))
    return _spread(x.unsqueeze(dim + 1), copies).flatten(dim, dim + 1)


@composite(integers="kept")
def repeat(input: Tensor, *given: Any) -> Tensor:
    counts = _listed(given)
    require(len(counts) >= input.ndim, "a count for each dim")
    x = input[(None,) * (len(counts) - input.ndim)]
    for dim, count in enumerate(counts):
        if count != 1:
            copies = x.new_empty(count, *[1] * (x.ndim - dim))
            x = _spread(x.unsqueeze(dim), copies).flatten(dim, dim + 1)
    return x


@composite(integers="kept")
def tile(input: Tensor, *given: Any, dims: Sequence[int] = ()) -> Tensor:
    counts = _listed(given) or dims
    return repeat(input, [*[1] * (input.ndim - len(counts)), *counts])


@composite(integers="kept")
def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    shifts, dims = _listed([shifts]), _listed([dims])
    if not dims and len(shifts) == 1:
        return roll(input.flatten(), shifts, 0).reshape(input.shape)
    require(len(shifts) == len(dims) > 0, "a shift for each dim")
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.shape[dim]
        sources = torch.arange(size, device=input.device) - shift % (size or 1)
        input = input[(slice(None),) * wrapped(dim, input.ndim) + (sources,)]
    return input


def _spread(x: Tensor, like: Tensor) -> Tensor:
    """`x` broadcast against `like` by the program, where flattening an `expand` would copy it."""
    return torch.where(
        torch.ones_like(like, dtype=torch.bool), x, 0 if x.dtype != torch.bool else False
    )


@composite("singe::pad", integers="kept")
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "constant":
        refuse(f"cannot fuse `pad` in mode {mode!r}; call it outside the fused function")
    require(len(pad) % 2 == 0 and len(pad) <= 2 * input.ndim, "two amounts for each padded dim")
    for dim, before, after in zip(range(input.ndim)[::-1], pad[::2], pad[1::2], strict=False):
        start, cut = (-amount if amount < 0 else 0 for amount in (before, after))
        input = input.narrow(dim, start, input.shape[dim] - start - cut) if start or cut else input
        left, right = (
            [input.new_full((*input.shape[:dim], n, *input.shape[dim + 1 :]), value or 0)]
            if n > 0
            else []
            for n in (before, after)
        )
        input = torch.cat([*left, input, *right], dim) if left or right else input
    return input


@composite(integers="kept")
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    require(input.dtype == torch.int64, "int64 classes")
    if num_classes == -1:
        refuse("cannot fuse `one_hot` without num_classes, since a value would decide a size")
    classes = torch.arange(num_classes, device=input.device)
    checked = torch.nn.functional.embedding(input, classes[:, None])
    return (checked == classes).long()
