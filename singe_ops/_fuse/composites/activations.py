"""The activations of `torch.nn.functional`."""

import torch
from torch import Tensor

from singe_ops._fuse.composites.table import composite
from singe_ops._fuse.errors import require

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@composite("_threshold", integers="kept")
def threshold(input: Tensor, threshold: float, value: float) -> Tensor:
    return input.masked_fill(input <= threshold, value)


@composite(integers="kept")
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    require(min_val <= max_val, "min_val not to be greater than max_val", ValueError)
    return input.masked_fill(input <= min_val, min_val).masked_fill(input >= max_val, max_val)


@composite(integers="kept")
def relu6(input: Tensor) -> Tensor:
    return hardtanh(input, 0, 6)


@composite()
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return torch.where(input > 0, input, input * negative_slope)


@composite()
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    channels = input.shape[1] if input.ndim > 1 else 1
    fits = weight.ndim <= 1 and (weight.numel() == 1 or weight.numel() == channels)
    require(fits, "one slope, or one for each channel")
    slopes = weight.reshape([-1, *[1] * (input.ndim - 2)] if input.ndim > 1 else [])
    return torch.where(input > 0, input, input * slopes)


@composite()
def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(input > 0, input, alpha * input.clamp(max=0).expm1())


@composite()
def celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(input > 0, input, alpha * (input.clamp(max=0) * (1 / alpha)).expm1())


@composite()
def selu(input: Tensor) -> Tensor:
    return SELU_SCALE * elu(input, SELU_ALPHA)


@composite()
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = input * beta
    return torch.where(scaled > threshold, input, scaled.clamp(max=threshold).exp().log1p() / beta)


@composite("logsigmoid")
def log_sigmoid(input: Tensor) -> Tensor:
    return -torch.logaddexp(-input, torch.zeros_like(input))


@composite()
def mish(input: Tensor) -> Tensor:
    return input * softplus(input, threshold=40.0).tanh()


@composite()
def hardsigmoid(input: Tensor) -> Tensor:
    return relu6(input + 3) / 6


@composite()
def hardswish(input: Tensor) -> Tensor:
    return input * hardsigmoid(input)


@composite()
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return input.masked_fill(input.abs() <= lambd, 0)


@composite()
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    require(lambd >= 0, "lambd not to be negative")
    return (input - input.sign() * lambd).masked_fill(input.abs() <= lambd, 0)


@composite(integers="floated")
def tanhshrink(input: Tensor) -> Tensor:
    return input - input.tanh()


@composite(integers="floated")
def softsign(input: Tensor) -> Tensor:
    return input / (input.abs() + 1)


@composite()
def glu(input: Tensor, dim: int = -1) -> Tensor:
    require(input.ndim > 0 and input.shape[dim] % 2 == 0, "an even size for the dim of `glu`")
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()
