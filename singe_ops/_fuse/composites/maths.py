"""Elementwise maths beyond the operations of programs."""

import math

import torch
from torch import Tensor

from singe_ops._fuse.composites.table import composite
from singe_ops._fuse.errors import require

# Beside its square, 1 is lost in any precision.
_LARGE = 1e9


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
    x = input
    if eps is not None and eps >= 0:  # unlike in `clamp`, the lower bound wins if the two cross
        x = input.clamp_max(1 - eps).masked_fill(input < eps, eps)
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
def signbit(input: Tensor) -> Tensor:
    return torch.ones_like(input).copysign(input) < 0


@composite(integers="kept")
def fmax(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input >= other) | other.isnan(), input, other)


@composite(integers="kept")
def fmin(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input <= other) | other.isnan(), input, other)


@composite("arcsinh", integers="floated")
def asinh(input: Tensor) -> Tensor:
    sign = torch.where(input < 0, -1, 1)
    size = input * sign
    excess = size * (size / (1 + torch.hypot(size, torch.ones_like(size))))
    return sign * torch.where(size > _LARGE, _log_of_twice(size), (size + excess).log1p())


@composite("arccosh", integers="floated")
def acosh(input: Tensor) -> Tensor:
    near = input.clamp_max(_LARGE)
    result = (near - 1 + (near - 1).sqrt() * (near + 1).sqrt()).log1p()
    return torch.where(input > _LARGE, _log_of_twice(input), result)


def _log_of_twice(x: Tensor) -> Tensor:
    return x.clamp_min(1).log() + math.log(2)


@composite(integers="floated")
def sinc(input: Tensor) -> Tensor:
    angle = input.masked_fill(input == 0, 1) * math.pi
    return torch.where(input == 0, 1 - (input * math.pi).square() / 6, angle.sin() / angle)


@composite()
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return torch.logaddexp(input * math.log(2), other * math.log(2)) / math.log(2)


@composite(integers="floated")
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    return input * exp2(other.to(input.dtype))


@composite(integers="floated")
def entr(input: Tensor) -> Tensor:
    return (-torch.xlogy(input, input)).masked_fill(input < 0, -math.inf)


@composite(integers="floated")
def ndtr(input: Tensor) -> Tensor:
    return (input * -math.sqrt(0.5)).erfc() / 2


@composite(integers="kept")
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    return torch.where(input == 0, values, input > 0)


@composite(integers="kept")
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    require(rtol >= 0 and atol >= 0, "tolerances that are not negative")
    a, b = (x if x.is_floating_point() else x.double() for x in (input, other))
    distance = (a - b).abs()
    is_close = (input == other) | (distance.isfinite() & (distance <= atol + (rtol * b).abs()))
    return is_close | (a.isnan() & b.isnan()) if equal_nan else is_close
