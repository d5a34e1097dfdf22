"""Reductions in the middle of a function, and the functions that are made of them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import singe_ops
from singe_ops import fuse, plan
from tests.support.outcomes import assert_like_unfused, outcome


def quantized(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def test_values_beside_a_scale_for_each_row(device):
    x = torch.randn(5, 64, device=device).bfloat16()
    assert_close(fuse(quantized)(x), quantized(x))
    assert len(plan(fuse(quantized), x).launches) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x.mean(),
        lambda x: (x * (x > 0)).sum(1) / (x > 0).sum(1).clamp(min=1),
        lambda x: x.std(0) + x.var(),
        lambda x: x.max(1),
        lambda x: x.round().min(-1, keepdim=True),
    ],
)
def test_reductions_anywhere(function, device):
    assert_like_unfused(function, torch.randn(3, 4, 8, device=device))


def test_the_first_of_equal_extremes_gets_the_gradient():
    x = torch.tensor([[1, 3, 3], [math.nan, 2, math.nan], [-math.inf] * 3])
    assert_like_unfused(lambda x: x.max(1), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_maximum_gets_its_gradient(dtype, device):
    def scaled(x):
        return x / x.abs().amax(-1, keepdim=True)

    x = (torch.randperm(32, device=device).view(2, 16) - 15.25).to(dtype).requires_grad_()
    (actual,), (exact,) = outcome(fuse(scaled), x)[2], outcome(scaled, x.double())[2]
    assert_close(actual, exact.to(dtype), rtol=0.02, atol=1e-3)


def test_the_variance_of_values_far_from_zero(device):
    x = 1e4 + torch.randn(8, 1000, device=device)
    exact = x.double().var(-1)
    error, torchs = ((y - exact).abs().max() for y in (fuse(torch.var)(x, -1), x.var(-1)))
    assert error <= max(torchs, 4 * torch.finfo().eps)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: singe_ops.rms_norm(x, w, 0.1, 1.0),
        lambda x, w: torch.ops.singe.rms_norm(x, weight=None),
    ],
)
def test_singes_own_norms(function):
    assert_like_unfused(function, torch.randn(3, 8), torch.randn(8))


def test_a_weighted_l1_loss():
    """Torch does not hand this weight to a mode."""
    assert_like_unfused(lambda x, y, w: F.l1_loss(x, y, weight=w), *torch.rand(3, 4, 5))


SPECIAL = [0, 1e-30, 1e-5, 0.5, 1, 1 + 1e-6, 3, 20, 88, 1e4, 1e12, 3e38, math.inf, math.nan]
MATHS = """log2 log10 exp2 tan sinh cosh asin acos atan asinh acosh atanh logit frac nan_to_num
    deg2rad isposinf isneginf"""
ACTIVATIONS = """elu celu selu softplus logsigmoid mish hardsigmoid hardswish hardshrink softshrink
    hardtanh relu6 leaky_relu softsign tanhshrink"""


@pytest.mark.parametrize("name", (MATHS + " " + ACTIVATIONS).split())
def test_special_values(name):
    function = getattr(F if name in ACTIVATIONS.split() else torch, name)
    x = torch.tensor([*SPECIAL, *(-value for value in SPECIAL)])
    expected = function(x if name == "nan_to_num" else x.double()).to(function(x).dtype)
    atol = 1e-7 if name == "tanhshrink" else 1e-37
    assert_close(fuse(function)(x), expected, rtol=1e-6, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_gradients_at_kinks_and_far_out(name):
    x = torch.tensor([-1e4, -100, -6, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 20, 100, 1e4])
    assert_like_unfused(getattr(F, name), x)


def test_binary_cross_entropy_of_certainties():
    x, target = torch.tensor([0, 0, 1, 1, 1e-20, 0.5]), torch.tensor([0.0, 1, 0, 1, 1, 1])
    args = x.requires_grad_(), target
    assert_close(
        outcome(fuse(F.binary_cross_entropy), *args), outcome(F.binary_cross_entropy, *args)
    )


@pytest.mark.parametrize(
    ("layout", "is_affine"), [(torch.channels_last, True), (torch.contiguous_format, False)]
)
def test_a_group_norm_of_long_groups(layout, is_affine, device):
    def function(x, *affine):
        return torch.nn.functional.group_norm(x, 2, *affine)

    x = (torch.randn(2, 8, 96, 88) + 3 * torch.randn(8, 1, 1)).contiguous(memory_format=layout)
    inputs, incoming = [x, *torch.randn(2 * is_affine, 8)], torch.randn(x.shape)
    leaves = [each.detach().to(device).requires_grad_() for each in inputs]
    exact = [each.double().contiguous().requires_grad_() for each in inputs]
    result, expected = fuse(function)(*leaves), function(*exact)
    assert result.stride() == x.stride()
    actual = result, *torch.autograd.grad(result, leaves, incoming.to(device))
    expected = expected, *torch.autograd.grad(expected, exact, incoming.double())
    for one, other in zip(actual, expected, strict=True):
        assert (one.cpu() - other).norm() < 1e-5 * other.norm()
