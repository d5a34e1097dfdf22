"""Functions whose rows no kernel holds: how few passes they take, and that each is right."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import singe_ops
from singe_ops import fuse, plan
from tests.support import plans
from tests.support.outcomes import assert_like_unfused, outcome
from tests.table import Sample


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def half(*sizes):
    return torch.empty(sizes, dtype=torch.bfloat16, device="meta")


def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 2, weight, bias))


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def norm_of_channels(x, weight, bias):
    centred = x.float() - x.float().mean(1, keepdim=True)
    normed = centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
    return (normed * weight[:, None, None] + bias[:, None, None]).to(x.dtype)


def passes(function, *args):
    """The launches that read the images, which have halves, forward and then backward."""
    args = [x.requires_grad_() for x in args]
    result = function(*args)
    backward = Sample(result, args, torch.empty_like(result))
    calls = (
        plans.variants(function, Sample(*args), plans.H100),
        plans.variants(torch.autograd.grad, backward, plans.H100),
    )
    wide = re.compile(r"Input<\d, \w+<bf16[^>]*>, \w+, [48]>")
    return tuple(
        sum(bool(wide.search(variant)) and "Row<" not in variant for variant in call)
        for call in calls
    )


@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous])
@pytest.mark.parametrize("function", [group_norm_silu, batch_norm])
def test_a_norm_of_long_rows_takes_two_passes_and_three_backward(function, layout):
    x = layout(half(8, 320, 128, 128))
    assert passes(fuse(function), x, half(320), half(320)) == (2, 3)


@pytest.mark.parametrize(
    ("function", "shape", "layout"),
    [
        (group_norm_silu, (1, 20, 41, 80), channels_last),
        (group_norm_silu, (2, 6, 10925), torch.Tensor.contiguous),
        (group_norm_silu, (3, 8, 5, 6), channels_last),
        (batch_norm, (3, 4, 105, 105), channels_last),
        (norm_of_channels, (3, 10, 6, 6), torch.Tensor.contiguous),
    ],
)
def test_norms_in_passes(function, shape, layout, device):
    x = layout(3 + torch.randn(shape, device=device))
    args = [x, *torch.randn(2, shape[1], device=device)]
    actual = outcome(fuse(function), *(x.requires_grad_() for x in args))
    exact = outcome(function, *(x.double() for x in args))
    assert_close(actual, exact, check_dtype=False, rtol=1e-4, atol=2e-4)


def test_the_second_derivative_of_a_long_group_norm():
    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope, x, x.detach().exp())

    def function(x):
        return F.group_norm(x, 1)

    x = torch.randn(1, 2, 16400, dtype=torch.float64, requires_grad=True)
    assert_close(curvature(fuse(function), x), curvature(function, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.amin(0), x.amax(0), x.sum(0)),
        lambda x: x.max(0),
        lambda x: (x.argmax(), x.double().sum(), (x > 3).any()),
        lambda x: (x.norm(dim=0), x.logsumexp(0), x.mean(0)),
        lambda x: x.amax((0, 2)) - x.amin((0, 2)),
        lambda x: (x.tanh(), x.sum(0), (x > 0).sum(0)),
        lambda x: (x.sum((0, 2)), x * 2, x > 0),
    ],
)
def test_reductions_over_the_same_dims_share_a_launch(function, device):
    x = torch.randn(301, 3, 12, device=device)
    assert_close(fuse(function)(x), function(x), rtol=1e-5, atol=1e-4)
    assert len(plan(fuse(function), x).launches) == 1


@pytest.mark.parametrize(
    "other",
    [
        lambda shift, z: shift.sum(1),
        lambda shift, z: (z[0] * shift).sum((1, 2)),
        lambda shift, z: z * shift,
    ],
)
def test_a_hoisted_value_keeps_its_shape_for_a_reader_of_another_size(other, device):
    def function(x, weight, z):
        mean, peak = x.mean((1, 2), keepdim=True), x.amax((1, 2), keepdim=True)
        shift = (mean * weight).sum(1, keepdim=True) + (peak * weight).amax(1, keepdim=True)
        return x * (peak * weight).exp() + shift, other(shift, z)

    x, z = torch.rand(2, 3, 11000, device=device), torch.rand(5, 11000, device=device)
    args = (x, torch.rand(3, 1, device=device), z)
    assert_close(fuse(function)(*args), function(*(x.double() for x in args)), check_dtype=False)


def test_a_pass_may_overwrite_what_it_sums(device):
    def function(x):
        total = x.sum(0)
        return total, x.mul_(2)

    x = torch.randint(9, (700, 12), device=device)
    assert_like_unfused(function, x)


@pytest.mark.parametrize(("shape", "dim"), [((33001, 4), 0), ((3, 2, 11001), (0, 2))])
def test_a_variance_in_one_pass_loses_nothing_to_an_offset_or_an_outlier(shape, dim, device):
    x = 1e5 + torch.randn(shape, device=device)
    x[0, 0] = -1e5
    assert_close(fuse(torch.var)(x, dim), x.double().var(dim).float(), rtol=2e-6, atol=0)
    assert sum("Reduce<" in x.variant for x in plan(fuse(torch.var), x, dim).launches) == 1


def test_a_variance_in_stripes_with_idle_slots_loses_nothing_to_an_offset(device):
    variance = fuse(lambda x, y: (x + y).var())
    x, y = 1e5 + torch.randn(1000, 44, device=device), torch.zeros(44, 1000, device=device).mT
    assert_close(variance(x, y), x.double().var().float(), rtol=2e-6, atol=0)
    assert "kStriped" in plan(variance, x, y).launches[0].variant


@pytest.mark.parametrize(("shape", "dim"), [((33001, 4), 0), ((3, 2, 11001), (0, 2))])
def test_a_variance_in_one_pass_is_finite_if_the_square_of_an_outlier_is(shape, dim, device):
    x = torch.randn(shape, device=device)
    x.view(-1)[0] = 1.7e19
    assert_close(fuse(torch.var)(x, dim), x.double().var(dim).float(), rtol=2e-6, atol=0)


def test_a_variance_in_one_pass_of_extreme_values(device):
    x = torch.ones(33001, 12, device=device)
    x[:, 0], x[:, 1], x[:, 2] = 0.1, 2.0**100, 1e-30
    x[0, 3], x[1500, 4], x[-1, 5], x[0, 6] = math.inf, -math.inf, math.inf, math.nan
    x[0, 7], x[1500, 8], x[::2, 9] = 1e30, -1e30, 1e25
    expected = [0, 0, 0, *[math.nan] * 4, *[math.inf] * 3, 0, 0]
    actual = fuse(torch.var)(x, 0)
    assert_close(actual, actual.new_tensor(expected), rtol=0, atol=1e-20, equal_nan=True)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("shape", [(3, 72, 20), (1, 520, 37), (1, 2056, 12), (2, 7, 5)])
def test_the_gradients_of_a_norm_on_a_permuted_input(name, shape, device):
    x = torch.randn(shape, device=device).mT.requires_grad_()
    weight = torch.randn(shape[1], device=device).requires_grad_()
    actual = outcome(lambda x, w: getattr(singe_ops, name)(x, w, eps=1e-5), x, weight)
    exact = outcome(
        lambda x, w: getattr(F, name)(x, w.shape, w, eps=1e-5), x.double(), weight.double()
    )
    assert_close(actual, exact, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("channels", "strategies"), [(192, "Row Reduce"), (4096, "Reduce Reduce")])
def test_a_norm_on_a_permuted_input_has_few_backward_launches(channels, strategies):
    args = [half(64, channels, 56).mT.requires_grad_(), half(channels).requires_grad_()]
    result = singe_ops.rms_norm(*args)
    backward = Sample(result, args, torch.empty_like(result))
    variants = plans.variants(torch.autograd.grad, backward, plans.H100)
    assert [variant.partition("<")[0] for variant in variants] == strategies.split()
