"""Reductions over all dims (`dim=None`), one, or any set. Half types accumulate in float32."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from singe_ops._overloads import Direct, call, call_overload, ops

_argmax: Direct = ops.argmax.default._op

Dims: TypeAlias = int | Sequence[int] | None


def _listed(dim: Dims) -> Dims:
    """A bare int is quicker to pass, but the schema refuses a symbolic one."""
    return [dim] if is_dynamo_compiling() and isinstance(dim, int) else dim


def _call_in(dtype: torch.dtype | None, op: Any, out: Tensor | None, *args: Any) -> Tensor:
    if dtype is None:
        return call(op, out, *args)
    return call_overload(op, "default", out, *args, dtype=dtype)


def sum(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, as `torch.sum`. `x` is first cast to `dtype`, if given."""
    return _call_in(dtype, ops.sum, out, x, _listed(dim), keepdim)


def mean(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean over `dim`, as `torch.mean`. `x` is first cast to `dtype`, if given."""
    return _call_in(dtype, ops.mean, out, x, _listed(dim), keepdim)


def prod(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product over `dim`, which may be several dims. `x` is first cast to `dtype`, if given."""
    return _call_in(dtype, ops.prod, out, x, _listed(dim), keepdim)


def nansum(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, with NaN counted as 0. `x` is first cast to `dtype`, if given."""
    return _call_in(dtype, ops.nansum, out, x, _listed(dim), keepdim)


def nanprod(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product over `dim`, with NaN counted as 1. `x` is first cast to `dtype`, if given."""
    return _call_in(dtype, ops.nanprod, out, x, _listed(dim), keepdim)


def sum_square(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum of the squares over `dim`. `x` is first cast to `dtype`, if given."""
    return _call_in(dtype, ops.sum_square, out, x, _listed(dim), keepdim)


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
    return _call_in(dtype, ops.vector_norm, out, x, ord, _listed(dim), keepdim)


def amax(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The largest value over `dim`, or NaN if there is one."""
    return call(ops.amax, out, x, _listed(dim), keepdim)


def amin(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The smallest value over `dim`, or NaN if there is one."""
    return call(ops.amin, out, x, _listed(dim), keepdim)


def all(x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether every value over `dim` is nonzero."""
    return call(ops.all, out, x, _listed(dim), keepdim)


def any(x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether any value over `dim` is nonzero."""
    return call(ops.any, out, x, _listed(dim), keepdim)


def logsumexp(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`log(sum(exp(x)))` over `dim`, in one pass and without overflow on the way."""
    return call(ops.logsumexp, out, x, _listed(dim), keepdim)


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
