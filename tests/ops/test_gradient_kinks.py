"""Where a derivative is undefined, finite differences say nothing, and torch is the rule."""

import functools
import math

import pytest
import torch

import singe_ops
from tests.support.backends import on
from tests.support.compare import assert_within

POINTS = torch.tensor([0.0, 1.0, -1.0, 2.0], dtype=torch.float64)
PAIRS = torch.cartesian_prod(POINTS, POINTS).t().contiguous().unbind()
TRIPLES = torch.cartesian_prod(POINTS, POINTS, POINTS)  # rows with ties, and with 0 to 3 zeros


def gradients(function, inputs, device):
    leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
    result = function(*leaves)
    weights = torch.arange(1.0, 1 + result.numel()).view(result.shape).to(result)
    return torch.autograd.grad(result, leaves, weights)


def assert_same_gradients(ours, theirs, inputs, device):
    pairs = zip(gradients(ours, inputs, device), gradients(theirs, inputs, "cpu"), strict=True)
    for actual, expected in pairs:
        assert_within(actual, expected, ulps=8, scale=1)


@pytest.mark.parametrize(
    "name", ["maximum", "minimum", "pow", "xlogy", "hypot", "atan2", "copysign"]
)
def test_binary_ops_at_ties_and_zeros(name, device):
    assert_same_gradients(getattr(singe_ops, name), getattr(torch, name), PAIRS, device)


@on("portable", "cuda")
@pytest.mark.parametrize("number", [0, 1, 2, 0.5])
def test_powers_with_a_number(number, device):
    for call in (lambda pow, x: pow(x, number), lambda pow, x: pow(number, x)):
        ours, theirs = (functools.partial(call, pow) for pow in (singe_ops.pow, torch.pow))
        assert_same_gradients(ours, theirs, [POINTS], device)


def test_clamp_on_and_between_crossed_bounds(device):
    """On a bound `x` gets the whole gradient. Releases of torch differ, so `where` is the rule."""

    def clamp(x, low, high):
        raised = torch.where(x >= low, x, low)
        return torch.where(raised <= high, raised, high)

    assert_same_gradients(singe_ops.clamp, clamp, TRIPLES.t().contiguous().unbind(), device)
    assert_same_gradients(
        lambda x: singe_ops.clamp(x, 0, 1), lambda x: clamp(x, 0, 1), [POINTS], device
    )


def test_the_slope_of_geglu_stays_finite_for_huge_gates(device):
    gate = torch.tensor([5e13, 1e14, -1e14])
    slope, _ = gradients(singe_ops.geglu, [gate, torch.ones(3)], device)
    assert slope.tolist() == [1, 2, 0]


def test_clamp_loses_no_gradient_between_equal_bounds(device):
    """Moving all three operands moves the result as far. torch drops it for an `x` below them."""
    shares = gradients(singe_ops.clamp, TRIPLES.t().contiguous().unbind(), device)
    assert sum(shares).tolist() == list(range(1, 1 + len(TRIPLES)))


@pytest.mark.parametrize("name", ["amax", "amin", "prod"])
def test_reductions_of_ties_and_zeros(name, device):
    ours, theirs = (functools.partial(getattr(m, name), dim=1) for m in (singe_ops, torch))
    assert_same_gradients(ours, theirs, [TRIPLES], device)


@on("portable", "cuda")
@pytest.mark.parametrize("order", [1, 2, 3, 0.5, math.inf, -math.inf])
def test_norms_of_ties_and_zeros(order, device):
    ours, theirs = (
        functools.partial(norm, ord=order, dim=1)
        for norm in (singe_ops.vector_norm, torch.linalg.vector_norm)
    )
    assert_same_gradients(ours, theirs, [TRIPLES], device)


@pytest.mark.parametrize(("name", "expected"), [("nansum", [1, 0, 1]), ("nanprod", [3, 0, 2])])
def test_a_skipped_nan_gets_no_gradient(name, expected, device):
    (gradient,) = gradients(getattr(singe_ops, name), [torch.tensor([2, math.nan, 3])], device)
    assert gradient.tolist() == expected


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([0, 2e15, 0, 2e15, 0, 2e15], [0] * 6),
        ([0, 2e30, 0, 2e30], [0] * 4),
        ([2e30, 0, 2e30], [0, math.inf, 0]),
        ([0, 1e-40, 3e38, 3e38], [math.inf, 0, 0, 0]),
    ],
)
def test_a_zero_wins_over_factors_whose_product_overflows(factors, expected, device):
    x = torch.tensor(factors, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(singe_ops.prod(x), x)
    zeros = [index for index, value in enumerate(expected) if value == 0]
    assert gradient[zeros].tolist() == [0] * len(zeros)
    assert (gradient != 0).sum() == len(expected) - len(zeros)


def test_a_branch_not_taken_gets_zero_even_from_a_nan(device):
    x = torch.ones(2, device=device, requires_grad=True)
    mask = torch.tensor([True, False], device=device)
    singe_ops.masked_fill(x, mask, 0).backward(torch.tensor([math.nan, 1], device=device))
    assert x.grad.tolist() == [0, 1]


def test_a_saved_input_that_is_overwritten_is_noticed():
    x = torch.ones(2, requires_grad=True).clone()
    product = singe_ops.mul(x, x)
    singe_ops.masked_fill_(x, torch.tensor([True, False]), 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_an_update_through_a_view_reaches_the_gradient_of_its_base(device):
    x, source = (torch.ones(n, device=device, requires_grad=True) for n in (4, 2))
    base = x.clone()
    singe_ops.copy_(base[1:3], source)
    base.backward(torch.tensor([1.0, 2, 3, 4], device=device))
    assert (x.grad.tolist(), source.grad.tolist()) == ([1, 0, 0, 4], [2, 3])


@pytest.mark.parametrize(
    "update",
    [singe_ops.copy_, lambda head, last: singe_ops.masked_fill_(head, torch.tensor(True), last)],
    ids=["copy_", "masked_fill_"],
)
def test_an_update_may_read_an_unbound_view_of_the_same_tensor(update):
    x = torch.arange(4.0, requires_grad=True)
    y = x.clone()
    update(y[:2], y.unbind()[3])
    y.sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 3]


def test_a_leaf_is_not_updated_in_place():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        singe_ops.copy_(x, torch.zeros(2))
    assert x.tolist() == [1, 1]
