"""Reductions over all dims (`dim=None`), one, or any set. Half types accumulate in float32."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from singe_ops._ops.overloads import Direct, call, call_overload, ops

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "logsumexp",
    "mean",
    "nanprod",
    "nansum",
    "prod",
    "sum",
    "sum_square",
    "vector_norm",
]

_argmax: Direct = ops.argmax.default._op

Dims: TypeAlias = int | Sequence[int] | None


def _reduce(
    op: Any,
    out: Tensor | None,
    operands: tuple[Any, ...],
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype | None = None,
) -> Tensor:
    # A bare dim is quicker to pass than a list, but the schema takes no symbolic or NumPy one.
    if out is None and dtype is None and type(dim) is int and not is_dynamo_compiling():
        result: Tensor = op.default._op(*operands, dim, keepdim)
        return result
    dims = [dim] if isinstance(dim, (Integral, torch.SymInt)) else dim
    if dtype is None:
        return call(op, out, *operands, dims, keepdim)
    return call_overload(op, "default", out, *operands, dims, keepdim, dtype=dtype)


def sum(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, as `torch.sum`. `x` is first cast to `dtype`, if given."""
    return _reduce(ops.sum, out, (x,), dim, keepdim, dtype)


def mean(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean over `dim`, as `torch.mean`. `x` is first cast to `dtype`, if given."""
    return _reduce(ops.mean, out, (x,), dim, keepdim, dtype)


def prod(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product over `dim`, which may be several dims. `x` is first cast to `dtype`, if given."""
    return _reduce(ops.prod, out, (x,), dim, keepdim, dtype)


def nansum(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, with NaN counted as 0. `x` is first cast to `dtype`, if given."""
    return _reduce(ops.nansum, out, (x,), dim, keepdim, dtype)


def nanprod(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product over `dim`, with NaN counted as 1. `x` is first cast to `dtype`, if given."""
    return _reduce(ops.nanprod, out, (x,), dim, keepdim, dtype)


def sum_square(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum of the squares over `dim`. `x` is first cast to `dtype`, if given."""
    return _reduce(ops.sum_square, out, (x,), dim, keepdim, dtype)


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The `ord`-norm over `dim`, as `torch.linalg.vector_norm`, without overflow on the way."""
    return _reduce(ops.vector_norm, out, (x, ord), dim, keepdim, dtype)


def amax(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The largest value over `dim`, or NaN if there is one."""
    return _reduce(ops.amax, out, (x,), dim, keepdim)


def amin(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The smallest value over `dim`, or NaN if there is one."""
    return _reduce(ops.amin, out, (x,), dim, keepdim)


def all(x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether every value over `dim` is nonzero."""
    return _reduce(ops.all, out, (x,), dim, keepdim)


def any(x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether any value over `dim` is nonzero."""
    return _reduce(ops.any, out, (x,), dim, keepdim)


def logsumexp(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`log(sum(exp(x)))` over `dim`, in one pass and without overflow on the way."""
    return _reduce(ops.logsumexp, out, (x,), dim, keepdim)


def argmax(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The int64 position of the first largest value, or first NaN, along `dim` or in flat `x`."""
    if out is None and not keepdim and not is_dynamo_compiling():
        return _argmax(x, dim)
    return call(ops.argmax, out, x, dim, keepdim)


def argmin(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The int64 position of the first smallest value, or first NaN, along `dim` or in flat `x`."""
    return call(ops.argmin, out, x, dim, keepdim)
