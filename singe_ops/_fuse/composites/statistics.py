"""The reductions of torch that are not operations of programs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.composites.table import composite
from singe_ops._fuse.numbers import pinned


def _define_spread(name: str, finish: Callable[[Tensor, Tensor], Any]) -> None:
    @composite(name=name)
    def spread(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (pinned(dim), unbiased)
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        dims = [dim] if isinstance(dim, int) else dim or range(input.ndim)
        # The second mean takes out the first one's rounding error, which an offset makes large.
        rough = input - input.mean(dim, keepdim=True).detach()
        squares = (rough - rough.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
        count = math.prod(input.shape[one] for one in dims) if input.ndim else 1
        freedom = count - correction if count > correction else 0
        return finish(squares / freedom, input.mean(dim, keepdim=keepdim))


def _deviation(variance: Tensor) -> Tensor:
    """In torch, a deviation of zero has a gradient of zero."""
    return variance.masked_fill(variance == 0, 0).sqrt()


_define_spread("var", lambda variance, mean: variance)
_define_spread("std", lambda variance, mean: _deviation(variance))
_define_spread("var_mean", lambda variance, mean: (variance, mean))
_define_spread("std_mean", lambda variance, mean: (_deviation(variance), mean))


@composite()
def nanmean(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return input.nansum(dim, keepdim) / input.isnan().logical_not().sum(dim, keepdim)


@composite(integers="kept")
def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    return (input != 0).sum(dim)


@composite(integers="kept")
def aminmax(input: Tensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return torch.return_types.aminmax((input.amin(dims, keepdim), input.amax(dims, keepdim)))
