"""The elementwise losses of `torch.nn.functional`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.composites.activations import log_sigmoid
from singe_ops._fuse.composites.table import composite
from singe_ops._fuse.errors import refuse
from singe_ops._fuse.shapes import are_equal


def _loss(promoted: int | None = None) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Adds the keywords that reduce a loss, with which `torch.nn.functional` calls it."""

    def register(each: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def loss(*args: Any, **options: Any) -> Tensor:
            reduction = options.pop("reduction", "mean")
            if (options.pop("size_average", None), options.pop("reduce", None)) != (None, None):
                refuse("cannot fuse a loss with `size_average` or `reduce`; use `reduction`")
            losses = each(*args, **options)
            if reduction == "batchmean" and each.__name__ == "kl_div":
                return losses.sum() / (args[0].shape[0] if args[0].ndim else 1)
            if reduction not in ("none", "mean", "sum"):
                refuse(
                    f"expected reduction 'none', 'mean' or 'sum', but got {reduction!r}", ValueError
                )
            return losses if reduction == "none" else getattr(losses, reduction)()

        signature, keyword = inspect.signature(each), inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=None) for name in _REDUCING]
        parameters = [*signature.parameters.values(), *added]
        functools.update_wrapper(loss, each)
        vars(loss)["__signature__"] = signature.replace(parameters=parameters)
        composite(promoted=promoted)(loss)
        return each

    return register


_REDUCING = ("reduction", "size_average", "reduce")


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight


def _refuse_weight(weight: Tensor | None) -> None:
    if weight is not None:
        refuse("cannot fuse this loss with `weight`; multiply the result of reduction='none'")


def _require_one_shape(input: Tensor, target: Tensor) -> None:
    if not are_equal(input.shape, target.shape):
        refuse("expected the target to have the shape of the input", ValueError)


@_loss()
def l1_loss(input: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Tensor:
    _refuse_weight(weight)
    return (input - target).abs()


@_loss()
def mse_loss(input: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Tensor:
    _refuse_weight(weight)
    return (input - target).square()


@_loss()
def smooth_l1_loss(input: Tensor, target: Tensor, *, beta: float = 1.0) -> Tensor:
    if beta < 0:
        refuse("expected beta not to be negative", RuntimeError)
    return huber_loss(input, target, delta=beta) / beta if beta else l1_loss(input, target)


@_loss()
def huber_loss(
    input: Tensor, target: Tensor, *, delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    _refuse_weight(weight)
    if delta <= 0:
        refuse("expected a positive delta", RuntimeError)
    distance = (input - target).abs()
    near = (input - target).clamp(-delta, delta).square() / 2
    return torch.where(distance < delta, near, delta * (distance - delta / 2))


@_loss()
def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, *, weight: Tensor | None = None, pos_weight: Tensor | None = None
) -> Tensor:
    _require_one_shape(input, target)
    factor = None if pos_weight is None else (pos_weight - 1) * target + 1
    return _weighted((1 - target) * input - _weighted(log_sigmoid(input), factor), weight)


@_loss()
def kl_div(input: Tensor, target: Tensor, *, log_target: bool = False) -> Tensor:
    if log_target:
        return target.exp() * (target - input)
    return torch.xlogy(target, target) - target * input


@_loss(promoted=1)
def soft_margin_loss(input: Tensor, target: Tensor) -> Tensor:
    return -log_sigmoid(input * target)


@_loss()
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, *, margin: float = 0
) -> Tensor:
    return (margin - target * (input1 - input2)).clamp_min(0)


@_loss(promoted=1)
def hinge_embedding_loss(input: Tensor, target: Tensor, *, margin: float = 1.0) -> Tensor:
    apart = torch.where(target != 1, (margin - input).clamp_min(0), 0)
    return apart + torch.where(target != -1, input, 0)


@_loss()
def poisson_nll_loss(
    input: Tensor, target: Tensor, *, log_input: bool = True, full: bool = False, eps: float = 1e-8
) -> Tensor:
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if not full:
        return losses
    stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
    return losses + stirling.masked_fill(target <= 1, 0)
