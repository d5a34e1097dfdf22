"""The random functions of `torch.nn.functional`."""

from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.composites.activations import SELU_ALPHA, SELU_SCALE, leaky_relu
from singe_ops._fuse.composites.movement import positions
from singe_ops._fuse.composites.norms import softmax
from singe_ops._fuse.composites.table import composite
from singe_ops._fuse.errors import require


def _drops(p: float, training: bool) -> bool:
    require(0 <= p <= 1, "a probability from 0 to 1", ValueError)
    return training and p > 0


def _kept(x: Tensor, p: float, dims: int) -> Tensor:
    """One draw for each index of the first `dims`."""
    shape = [*x.shape[:dims], *[1] * (x.ndim - dims)]
    return torch.rand_like(x.new_empty(shape)) >= p


def _dropped(x: Tensor, p: float, training: bool, dims: int) -> Tensor:
    if not _drops(p, training):
        return x
    return x * _kept(x, p, dims) * (1 / (1 - p) if p < 1 else 0.0)


def _alpha_dropped(x: Tensor, p: float, training: bool, dims: int) -> Tensor:
    """Drops to the limit of SELU, and keeps the mean and variance of a standard normal."""
    if not _drops(p, training):
        return x
    if p == 1:
        return x * 0
    limit = -SELU_ALPHA * SELU_SCALE
    scale: float = ((1 - p) * (1 + p * limit**2)) ** -0.5
    return (torch.where(_kept(x, p, dims), x, limit) - p * limit) * scale


@composite(integers="kept")
def dropout(input: Tensor, p: float = 0.5, training: bool = True, *, train: bool = True) -> Tensor:
    return _dropped(input, p, training and train, input.ndim)


@composite()
def dropout1d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    require(input.ndim in (2, 3), "2 or 3 dims for dropout1d")
    return _dropped(input, p, training, input.ndim - 1)


@composite()
def dropout2d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return _dropped(input, p, training, 2)


@composite()
def dropout3d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return _dropped(input, p, training, 2 if input.ndim == 5 else 1)


@composite()
def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False) -> Tensor:
    return _alpha_dropped(input, p, training, input.ndim)


@composite()
def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False) -> Tensor:
    return _alpha_dropped(input, p, training, 2)


@composite()
def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Tensor:
    require(lower <= upper, "lower not to be greater than upper")
    place: Any = torch.rand_like(input) if training else 0.5
    return leaky_relu(input, lower + (upper - lower) * place)


@composite()
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    positive = torch.rand_like(logits).clamp_min(torch.finfo(logits.dtype).eps / 4)
    soft = softmax((logits - (-positive.log()).log()) / tau, dim)
    if not hard:
        return soft
    return (positions(soft, dim) == soft.max(dim, keepdim=True).indices) + (soft - soft.detach())
