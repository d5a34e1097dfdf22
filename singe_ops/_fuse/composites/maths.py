"""Elementwise maths beyond the operations of programs."""

import math

import torch
from torch import Tensor

from singe_ops._fuse.composites.table import composite


@composite(integers="floated")
def log2(input: Tensor) -> Tensor:
    """Exact at each power of two, since `ceil` or `floor` often follows."""
    result = input.log() / math.log(2)
    nearest = result.detach().round()
    is_power = (exp2(nearest) == input) & nearest.isfinite()
    return torch.where(is_power, nearest + (result - result.detach()), result)


@composite(integers="floated")
def log10(input: Tensor) -> Tensor:
    return input.double().log() / math.log(10)


@composite(integers="floated")
def exp2(input: Tensor) -> Tensor:
    return torch.pow(2.0, input)


@composite(integers="floated")
def tan(input: Tensor) -> Tensor:
    return input.sin() / input.cos()


@composite(integers="floated")
def sinh(input: Tensor) -> Tensor:
    """In factors that neither cancel near zero nor overflow before the result does."""
    half = input / 2
    return (half.expm1() - (-half).expm1()) * ((half.exp() + (-half).exp()) / 2)


@composite(integers="floated")
def cosh(input: Tensor) -> Tensor:
    up, down = (input / 2).exp(), (input / -2).exp()
    return up / 2 * up + down / 2 * down


@composite("arctan", integers="floated")
def atan(input: Tensor) -> Tensor:
    return torch.atan2(input, torch.ones_like(input))


@composite("arcsin", integers="floated")
def asin(input: Tensor) -> Tensor:
    return torch.atan2(input, ((1 - input) * (1 + input)).sqrt())


@composite("arccos", integers="floated")
def acos(input: Tensor) -> Tensor:
    return torch.atan2(((1 - input) * (1 + input)).sqrt(), input)


@composite("arctanh", integers="floated")
def atanh(input: Tensor) -> Tensor:
    return (input.log1p() - (-input).log1p()) / 2


@composite(integers="floated")
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = input if eps is None else input.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


@composite(integers="floated")
def deg2rad(input: Tensor) -> Tensor:
    return input * (math.pi / 180)


@composite(integers="floated")
def rad2deg(input: Tensor) -> Tensor:
    return input * (180 / math.pi)


@composite()
def frac(input: Tensor) -> Tensor:
    return input - input.trunc()


@composite(integers="kept")
def isposinf(input: Tensor) -> Tensor:
    return input.isinf() & (input > 0)


@composite(integers="kept")
def isneginf(input: Tensor) -> Tensor:
    return input.isinf() & (input < 0)


@composite(integers="kept")
def fmax(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input >= other) | other.isnan(), input, other)


@composite(integers="kept")
def fmin(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input <= other) | other.isnan(), input, other)
