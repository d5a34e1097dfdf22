"""The losses of `torch.nn.functional` that compare element with element, or row with row."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from singe_ops._fuse.composites.activations import log_sigmoid
from singe_ops._fuse.composites.norms import pairwise_distance
from singe_ops._fuse.composites.table import Losses, loss
from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.shapes import are_equal


def weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight


def _require_like(input: Tensor, other: Tensor | None, name: str) -> None:
    if other is not None and not are_equal(input.shape, other.shape):
        refuse(f"expected the {name} to have the shape of the input", ValueError)


def _by_weight(losses: Tensor, weight: Tensor | None) -> Losses:
    _require_like(losses, weight, "weight")
    return Losses(weighted(losses, weight), weight)


@loss()
def l1_loss(input: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Losses:
    return _by_weight((input - target).abs(), weight)


@loss()
def mse_loss(input: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Losses:
    return _by_weight((input - target).square(), weight)


@loss()
def smooth_l1_loss(input: Tensor, target: Tensor, *, beta: float = 1.0) -> Tensor:
    require(beta >= 0, "beta not to be negative")
    return huber_loss(input, target, delta=beta) / beta if beta else (input - target).abs()


@loss()
def huber_loss(
    input: Tensor, target: Tensor, *, delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    require(delta > 0, "a positive delta")
    _require_like(input, weight, "weight")
    distance = (input - target).abs()
    near = (input - target).clamp(-delta, delta).square() / 2
    return weighted(torch.where(distance < delta, near, delta * (distance - delta / 2)), weight)


@loss()
def binary_cross_entropy(input: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Tensor:
    """Next to 0 and 1, torch bounds the logarithms and the gradient each in its own way."""
    _require_like(input, target, "target")
    least_variance = 1e-12
    is_inside = input * (1 - input) >= least_variance
    x = torch.where(is_inside, input, input.detach())
    losses = (target - 1) * (-x).log1p().clamp_min(-100) - target * x.log().clamp_min(-100)
    slope = torch.where(is_inside, 0, (input - target).detach() / least_variance)
    return weighted(losses + (input - input.detach()) * slope, weight)


@loss()
def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, *, weight: Tensor | None = None, pos_weight: Tensor | None = None
) -> Tensor:
    _require_like(input, target, "target")
    factor = None if pos_weight is None else (pos_weight - 1) * target + 1
    return weighted((1 - target) * input - weighted(log_sigmoid(input), factor), weight)


@loss()
def kl_div(input: Tensor, target: Tensor, *, log_target: bool = False) -> Tensor:
    if log_target:
        return target.exp() * (target - input)
    return torch.xlogy(target, target) - target * input


@loss(promoted=1)
def soft_margin_loss(input: Tensor, target: Tensor) -> Tensor:
    return -log_sigmoid(input * target)


@loss()
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, *, weight: Tensor | None = None
) -> Tensor:
    terms = (target - 1) * log_sigmoid(-input) - target * log_sigmoid(input)
    return weighted(terms, weight).mean(-1)


@loss()
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, *, margin: float = 0
) -> Tensor:
    require(input1.ndim == input2.ndim == target.ndim, "tensors with as many dims each")
    return (margin - target * (input1 - input2)).clamp_min(0)


@loss(promoted=1)
def hinge_embedding_loss(input: Tensor, target: Tensor, *, margin: float = 1.0) -> Tensor:
    apart = torch.where(target != 1, (margin - input).clamp_min(0), 0)
    return apart + torch.where(target != -1, input, 0)


@loss(promoted=2)
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, *, margin: float = 0
) -> Tensor:
    require(input1.ndim == input2.ndim == target.ndim + 1 <= 2, "one target for each pair of rows")
    first, second = (x.square().sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    apart = torch.where(target == -1, (cosine - margin).clamp_min(0), 0)
    return apart + torch.where(target == 1, 1 - cosine, 0)


@loss()
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
) -> Tensor:
    require(margin > 0, "a positive margin", ValueError)
    require(anchor.ndim == positive.ndim == negative.ndim, "tensors with as many dims each")
    distance = distance_function or pairwise_distance
    apart = distance(anchor, negative)
    apart = torch.minimum(apart, distance(positive, negative)) if swap else apart
    return (margin + distance(anchor, positive) - apart).clamp_min(0)


@loss()
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
) -> Tensor:
    def distance(a: Tensor, b: Tensor) -> Tensor:
        return pairwise_distance(a, b, p, eps)

    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap
    )


@loss()
def poisson_nll_loss(
    input: Tensor, target: Tensor, *, log_input: bool = True, full: bool = False, eps: float = 1e-8
) -> Tensor:
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if not full:
        return losses
    stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
    return losses + stirling.masked_fill(target <= 1, 0)


@loss()
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, *, full: bool = False, eps: float = 1e-6
) -> Tensor:
    """Torch reads the variances to refuse a negative one, which here gives NaN."""
    if not isinstance(var, Tensor):
        require(var >= 0, "a variance that is not negative", ValueError)
        var = torch.full_like(input, var)
    var = var[..., None] if var.ndim < input.ndim else var
    fits = var.ndim == input.ndim and all(
        size == full_size or size == 1
        for size, full_size in zip(var.shape, input.shape, strict=True)
    )
    require(fits, "variances that broadcast to the input", ValueError)
    bounded = torch.where(var < eps, var - var.detach() + eps, var).masked_fill(var < 0, math.nan)
    losses = (bounded.log() + (input - target).square() / bounded) / 2
    return losses + math.log(math.tau) / 2 if full else losses
