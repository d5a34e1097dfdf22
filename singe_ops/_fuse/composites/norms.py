"""Softmax, variance and the norms of `torch.nn.functional`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.composites.table import composite
from singe_ops._fuse.errors import refuse
from singe_ops._fuse.numbers import pinned
from singe_ops._fuse.shapes import are_equal


def _shifted(x: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        refuse("cannot fuse a softmax without a dim; name one")
    return x - x.amax(dim, keepdim=True).detach()


@composite()
def softmax(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    weights = _shifted(input, dim).exp()
    return weights / weights.sum(dim, keepdim=True)


@composite()
def softmin(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    return softmax(-input, dim)


@composite()
def log_softmax(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    shifted = _shifted(input, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _centred(x: Tensor, dims: Any) -> Tensor:
    """The second mean takes out the rounding error of the first, which a large offset makes big."""
    rough = x - x.mean(dims, keepdim=True).detach()
    return rough - rough.mean(dims, keepdim=True)


@composite()
def var_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dim = pinned(dim)
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    dims = [dim] if isinstance(dim, int) else dim or range(input.ndim)
    squares = _centred(input, dim).square().sum(dim, keepdim=keepdim)
    count = math.prod(input.shape[one] for one in dims) if input.ndim else 1
    freedom = count - correction if count > correction else 0
    return squares / freedom, input.mean(dim, keepdim=keepdim)


@composite()
def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    return var_mean(input, dim, unbiased, keepdim, correction=correction)[0]


@composite()
def std_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(input, dim, unbiased, keepdim, correction=correction)
    # In torch, a deviation of zero has a gradient of zero.
    return variance.masked_fill(variance == 0, 0).sqrt(), mean


@composite()
def std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    return std_mean(input, dim, unbiased, keepdim, correction=correction)[0]


def _last_dims(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> list[int]:
    shape = [shape] if isinstance(shape, int) else shape
    shapes = [x.shape[-len(shape) :], *(one.shape for one in parameters if one is not None)]
    if not shape or not all(are_equal(one, shape) for one in shapes):
        refuse(
            "expected the last dims, the weight and the bias to have normalized_shape", RuntimeError
        )
    return list(range(-len(shape), 0))


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


@composite(promoted=1)
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    dims = _last_dims(input, normalized_shape, weight)
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _affine(input * (input.square().mean(dims, keepdim=True) + eps).rsqrt(), weight, None)


@composite(promoted=1)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    dims = _last_dims(input, normalized_shape, weight, bias)
    return _affine(_standardised(input, dims, eps), weight, bias)


@composite(promoted=1)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = (num_groups, input.shape[1] // num_groups)
    shape = (*groups, *[1] * (input.ndim - 2))
    weight, bias = (x if x is None else x.view(shape) for x in (weight, bias))
    normed = _standardised(input.unflatten(1, groups), list(range(2, input.ndim + 1)), eps)  # type: ignore[no-untyped-call]
    return _affine(normed, weight, bias).flatten(1, 2)


@composite()
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(input, p, dim, keepdim=True)
    return input / norm.clamp_min(eps)
