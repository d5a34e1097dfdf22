"""A backward pass goes over memory no more often than it must, and still gives torch's values."""

import functools
import re

import pytest
import torch
from torch.testing import assert_close

import singe_ops
from tests.support import plans
from tests.support.backends import on, on_kernels
from tests.support.dtypes import name_of
from tests.support.guard import assert_guard_intact, guarded
from tests.support.layouts import dense, misaligned
from tests.table import Sample

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)


def gated(x, y, bias):
    return (x + bias).tanh() * y


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def add_rms_norm(x, residual, weight):
    return rms_norm(x + residual, weight) + (x + residual)


def backward_families(function, *shapes, dtype=torch.bfloat16):
    leaves = [torch.empty(s, dtype=dtype, device="meta", requires_grad=True) for s in shapes]
    result = function(*leaves)
    call = Sample(result, leaves, torch.empty_like(result))
    variants = plans.variants(torch.autograd.grad, call, plans.H100)
    return [re.match(r"\w+", variant)[0] for variant in variants]


X, ROW, COLUMN = (512, 256), (256,), (512, 1)


@pytest.mark.parametrize(
    ("function", "shapes", "families"),
    [
        (singe_ops.add, [X, X], []),
        (singe_ops.transpose, [X], []),
        (lambda x: singe_ops.permute(x, (1, 0)), [X], []),
        (lambda x: singe_ops.pack_downsample_2d(x, 2), [X], []),
        (lambda x: singe_ops.sum(x, 0), [X], []),
        (singe_ops.add, [X, ROW], ["Reduce"]),
        (singe_ops.mul, [X, COLUMN], ["Row"]),
        # Each Reduce here finishes the Row's partial sums.
        (singe_ops.mul, [X, ROW], ["Row", "Reduce"]),
        (singe_ops.rms_norm, [X, ROW], ["Row", "Reduce"]),
        (singe_ops.fuse(gated), [X, X, ROW], ["Row", "Reduce"]),
        # The first Stream of each converts a tensor of the result's size.
        (lambda x: singe_ops.logsumexp(x, 1), [X], ["Stream", "Stream"]),
        (lambda x: singe_ops.vector_norm(x, 2, 1), [X], ["Stream", "Stream"]),
        # Ties are counted as the gradient is written, if a row group can hold them all.
        (lambda x: singe_ops.amax(x, 1), [X], ["Row"]),
        (lambda x: singe_ops.amin(x, 0), [X], ["Row"]),
        (singe_ops.amax, [X], ["Row"]),
        (singe_ops.amax, [(1024, 512)], ["Reduce", "Stream"]),
    ],
)
def test_launches(function, shapes, families):
    assert backward_families(function, *shapes) == families


def assert_gradients(function, reference, inputs, device):
    ours = [x.to(device).requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    result = function(*ours)
    seed = torch.randn(result.shape).to(result.dtype)
    actual = torch.autograd.grad(result, ours, seed.to(device))
    expected = torch.autograd.grad(reference(*exact), exact, seed.double())
    for gradient, wanted in zip(actual, expected, strict=True):
        tolerance = 2 * max(torch.finfo(gradient.dtype).eps, 1e-5)
        floor = tolerance * wanted.abs().mean().item()
        assert_close(gradient.cpu().double(), wanted, rtol=tolerance, atol=floor)


@pytest.mark.sanitize
@on_kernels
@each_dtype
@pytest.mark.parametrize(
    ("rows", "length"),
    [(1, 64), (1031, 72), (301, 1000), (7, 8192)],
    ids=["one_row", "many_rows_a_warp", "rows_in_turn", "longest"],
)
def test_a_weights_gradient_comes_with_the_inputs(rows, length, dtype, backend, device):
    rows *= 5 if backend == "cuda" and rows > 1 else 1
    x, weight = torch.randn(rows, length).to(dtype), torch.randn(length).to(dtype)
    assert_gradients(singe_ops.rms_norm, rms_norm, [x, weight], device)


@on_kernels
def test_two_inputs_share_one_gradient(device):
    def function(x, residual, weight):
        return singe_ops.add(*singe_ops.add_rms_norm(x, residual, weight))

    inputs = [torch.randn(3, 37, 128), torch.randn(3, 37, 128), torch.randn(128)]
    assert_gradients(function, add_rms_norm, inputs, device)


@on_kernels
@pytest.mark.parametrize(
    "shapes",
    [[(96,), (96,)], [(5, 43, 1), (5, 43, 1)], [(96,), (5, 43, 1)], [(43, 96), (5, 1, 96)]],
    ids=["two_columns", "two_rows", "one_of_each", "neither"],
)
def test_several_broadcast_inputs(shapes, device):
    inputs = [torch.randn(shape) for shape in [(5, 43, 96), *shapes]]
    assert_gradients(singe_ops.fuse(gated), gated, inputs, device)


@pytest.mark.parametrize("shape", [(4, 3), (3,)], ids=["dense", "broadcast"])
def test_leaves_with_equal_gradients_accumulate_apart(shape):
    x, total = torch.full((4, 3), 2.0), singe_ops.fuse(lambda x, a, b: x * (a + b))
    a, b = (torch.randn(shape, requires_grad=True) for _ in range(2))
    for _ in range(2):
        total(x, a, b).sum().backward()
    assert a.grad.sum() == b.grad.sum() == 48


@pytest.mark.sanitize
@on_kernels
@pytest.mark.parametrize("layout", [dense, misaligned])
@pytest.mark.parametrize("dims", [(0, 1), (2,)], ids=["columns", "rows"])
def test_an_update_and_its_sum_are_one_pass(dims, layout, device):
    def step(x, y):
        x *= y
        return x.sum(dims)

    x, y = torch.randn(3, 50, 200), torch.randn(3, 50, 200)
    given = guarded(x.shape, x.dtype, device, layout).copy_(x), y.to(device)
    fused = singe_ops.fuse(step)
    assert singe_ops.plan(fused, *given).launches[0].family == "row"
    assert_close(fused(*given).cpu(), step(x, y), rtol=1e-5, atol=1e-4)
    assert_close(given[0].cpu(), x)
    assert_guard_intact(given[0])


@on("portable", "cuda")
@each_dtype
@pytest.mark.parametrize("name", ["logsumexp", "amax"])
@pytest.mark.parametrize("overwrites", [False, True])
def test_a_reductions_result_serves_its_gradient_unless_overwritten(
    name, dtype, overwrites, device
):
    def function(x):
        result = getattr(singe_ops, name)(x, 1)
        return result.add_(1) if overwrites else result

    # Near 100, a result rounded to bfloat16 would be off by up to a quarter.
    x = (torch.randn(9, 40) + 100).to(dtype)
    assert_gradients(function, lambda x: getattr(torch, name)(x, 1), [x], device)


@pytest.mark.sanitize
@on_kernels
@pytest.mark.parametrize("name", ["amax", "prod"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((37, 200), 1), ((3, 200, 40), 1), ((5, 7, 333), -3), ((33000, 2), 0)],
    ids=["last", "middle", "first", "too_long_to_hold"],
)
def test_ties_and_zeros_are_counted_along_any_dim(name, shape, dim, device):
    x = torch.randint(0, 2, shape) * 2.0 - 1
    x[torch.rand(shape) < 1 / shape[dim]] = 0
    ours, reference = (functools.partial(getattr(m, name), dim=dim) for m in (singe_ops, torch))
    assert_gradients(ours, reference, [x], device)


def test_a_computed_maximum_is_found_again_over_the_first_dim(device):
    def peak(x):
        return torch.nn.functional.gelu(x).amax(0)

    assert_gradients(singe_ops.fuse(peak), peak, [torch.randn(64, 40)], device)


@pytest.mark.parametrize("rows", [3, 1], ids=["dense", "expanded"])
def test_a_maximums_gradient_is_a_contiguous_tensor_of_its_own(rows, device):
    x = torch.randn(rows, 4, device=device).expand(3, 4).requires_grad_()
    (gradient,) = torch.autograd.grad(singe_ops.amax(x, 0).sum(), x)
    assert gradient.is_contiguous()
    assert not gradient._is_view()


def test_leaves_under_one_maximum_accumulate_apart(device):
    a, b = (torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2))
    peak = singe_ops.fuse(lambda a, b: (a + b).amax(0))
    for _ in range(2):
        peak(a, b).sum().backward()
    assert a.grad.sum() == b.grad.sum() == 8


def test_a_reduction_for_training_still_names_itself():
    x = torch.ones(3, 4, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(IndexError, match="singe::logsumexp: expected dim"):
        singe_ops.logsumexp(x, 5)


def test_a_count_of_nonzeros_has_a_gradient_of_zero():
    x = torch.randn(3, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(singe_ops.vector_norm(x, 0, 1).sum(), x)
    assert not gradient.any()
