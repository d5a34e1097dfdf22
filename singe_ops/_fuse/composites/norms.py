"""Softmax, the norms and the distances of `torch.nn.functional`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.composites.movement import pad
from singe_ops._fuse.composites.table import composite
from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.shapes import are_equal

# A block of threads holds no more, so a longer group takes several passes in any case.
_LONGEST_HELD_GROUP = 32768


def _shifted(x: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        refuse("cannot fuse a softmax without a dim; name one")
    return x - x.amax(dim, keepdim=True).detach()


@composite()
def softmax(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    weights = _shifted(input, dim).exp()
    return weights * weights.sum(dim, keepdim=True).reciprocal()


@composite()
def softmin(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    return softmax(-input, dim)


@composite()
def log_softmax(input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    shifted = _shifted(input, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _last_dims(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> list[int]:
    shape = [shape] if isinstance(shape, int) else shape
    shapes = [x.shape[-len(shape) :], *(one.shape for one in parameters if one is not None)]
    fits = bool(shape) and all(are_equal(one, shape) for one in shapes)
    require(fits, "the last dims, the weight and the bias to have normalized_shape")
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
    require(input.ndim >= 2 and num_groups > 0, "a dim of channels, and at least one group")
    require(input.shape[1] % num_groups == 0, "the groups to divide the channels")
    fits = all(x is None or are_equal(x.shape, input.shape[1:2]) for x in (weight, bias))
    require(fits, "a weight and a bias for each channel")
    groups = (num_groups, input.shape[1] // num_groups)
    shape = (*groups, *[1] * (input.ndim - 2))
    weight, bias = (x if x is None else x.view(shape) for x in (weight, bias))
    grouped = torch.unflatten(input, 1, groups)
    if input.ndim > 2 and math.prod(input.shape[2:]) * groups[1] > _LONGEST_HELD_GROUP:
        return _group_norm_by_channel(grouped, weight, bias, eps).flatten(1, 2)
    normed = _standardised(grouped, list(range(2, input.ndim + 1)), eps)
    return _affine(normed, weight, bias).flatten(1, 2)


def _group_norm_by_channel(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Each pass sees whole channels, so that its packs need not end where a group does."""
    pixels = list(range(3, x.ndim))
    means = x.mean(pixels, keepdim=True)
    variances = (x - means).square().mean(pixels, keepdim=True)
    mean = means.mean(2, keepdim=True)
    scale = ((variances + (means - mean).square()).mean(2, keepdim=True) + eps).rsqrt()
    scale = scale * (torch.ones_like(means) if weight is None else weight)
    return x * scale + ((0 if bias is None else bias) - mean * scale)


@composite()
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(input, p, dim, keepdim=True)
    return input / norm.clamp_min(eps)


@composite()
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / torch.where(norm < eps, norm - norm.detach() + eps, norm)

    return (unit(x1 + torch.zeros_like(x2)) * unit(x2 + torch.zeros_like(x1))).sum(dim)


@composite()
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    distance: Tensor = torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim=keepdim)
    return distance


@composite()
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    require(input.ndim >= 3, "at least 3 dims", ValueError)
    padded = pad(input, [0, 0] * (input.ndim - 2) + [size // 2, (size - 1) // 2])
    first, *others = (padded.narrow(1, at, input.shape[1]).square() for at in range(size))
    return input / (sum(others, first) * (alpha / size) + k).pow(beta)


@composite(promoted=1, updated=("running_mean", "running_var"))
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    dims = [0, *range(2, input.ndim)] if training else None
    return _channel_norm(input, dims, running_mean, running_var, weight, bias, momentum, eps)


@composite(promoted=1, updated=("running_mean", "running_var"))
def instance_norm(
    input: Tensor,
    *,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    dims = list(range(2, input.ndim)) if use_input_stats else None
    return _channel_norm(input, dims, running_mean, running_var, weight, bias, momentum, eps)


def _channel_norm(
    x: Tensor,
    dims: list[int] | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """By the statistics over `dims`, which the running ones then approach, or else by those."""
    require(x.ndim >= 2, "a dim of channels")

    def by_channel(values: Any) -> Any:
        require(values is None or are_equal(values.shape, x.shape[1:2]), "a value for each channel")
        return values if values is None else values.to(x.dtype)[(..., *[None] * (x.ndim - 2))]

    mean, variance = by_channel(running_mean), by_channel(running_var)
    if dims is None:
        require(mean is not None and variance is not None, "running statistics in evaluation")
        mean, variance = mean.detach(), variance.detach()
    else:
        count = math.prod(x.shape[dim] for dim in dims)
        require(count != 1, "more than one value for each channel in training", ValueError)
        mean = x.mean(dims, keepdim=True)
        variance = (x - mean).square().mean(dims, keepdim=True)
        for running, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None and x.numel():
                new = new.detach() if 0 in dims else new.detach().mean(0, keepdim=True)
                running.copy_(running.to(x.dtype).lerp(new.squeeze(0, *range(2, x.ndim)), momentum))
    return _affine((x - mean) * (variance + eps).rsqrt(), by_channel(weight), by_channel(bias))
