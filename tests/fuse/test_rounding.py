"""A half that is cast, written in place or returned is rounded, and every step sees it so."""

import pytest
import torch
from torch.testing import assert_close

import singe_ops
from singe_ops import fuse

ONE = 1.0


def kahan_(p, c, u):
    c.add_(u)
    old = p.clone()
    p.add_(c)
    c.add_(old.sub_(p))


def capturing_kahan_(p, c, u):
    kahan_(p, c, u * ONE)


def used_before_it_is_returned(a, b):
    total = a + b
    return total - a, total


def written_to_a_temporary(a, b):
    total = a.clone()
    total += b
    return total - a


FUNCTIONS = [
    lambda a, b: (a + b).to(a.dtype).float(),
    lambda a, b: (a + b).to(a.dtype) - a,
    lambda a, b: (a + b).float(),
    lambda a, b: (a + b)[torch.arange(3, device=a.device)].float(),
    lambda a, b: (a + b).double() * 3,
    lambda a, b: torch.where(a > 0, (a + b).type_as(a), b).float(),
    lambda a, b: a.float().copy_(a + b),
    lambda a, b: torch.add(a, b, out=b) - a,
    lambda a, b: (a + b).sum(dtype=torch.float32),
    lambda a, b: (a.float() + b).sum().to(a.dtype).float(),
    lambda a, b: torch.where(a > 0, a, b).mul_(1.01).sum().float(),
    used_before_it_is_returned,
    written_to_a_temporary,
]


def operands(dtype, device="cpu"):
    return [torch.full((7,), value, dtype=dtype, device=device) for value in (1, 3e-4)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_as_in_the_unfused_function(dtype, device):
    def all_of(wrap):
        return [wrap(function)(*operands(dtype, device)) for function in FUNCTIONS]

    assert_close(all_of(fuse), all_of(lambda function: function), rtol=0, atol=0)


def test_an_overflow_in_place_is_seen(device):
    g = torch.full((4,), 60000, dtype=torch.half, device=device)
    assert fuse(lambda g: g.mul_(2).isinf().any())(g)
    assert g.isinf().all()


def test_a_rounded_reduction_keeps_its_gradient():
    x = torch.full((3,), 40000, dtype=torch.half, requires_grad=True)
    total = fuse(lambda x: x.sum().float())(x)
    assert total.isinf()
    assert torch.autograd.grad(total, x)[0].tolist() == [1] * 3


def test_stored_values_pass_through_unrounded():
    def function(a, b):
        return a.copy_(torch.where(a > 0, a, b).to(a.dtype)).float()

    (launch,) = singe_ops.plan(fuse(function), *operands(torch.bfloat16)).launches
    assert "cast" in launch.program
    assert not [line for line in launch.program.splitlines()[3:] if line.endswith("bfloat16")][1:]


def compensated_sum(step, device="cpu", count=1000):
    p, c, u = (torch.full((4,), x, dtype=torch.bfloat16, device=device) for x in (1, 0, 1e-3))
    for _ in range(count):
        step(p, c, u)
    return p.tolist(), c.tolist()


def test_a_compensated_sum(device):
    assert compensated_sum(fuse(kahan_), device) == compensated_sum(kahan_)
    assert compensated_sum(kahan_)[0] == [2] * 4


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("function", [kahan_, capturing_kahan_])
def test_a_compensated_sum_when_compiled(function):
    fused = fuse(function)

    @torch.compile(fullgraph=True)
    def twice(*args):
        fused(*args)
        fused(*args)

    assert compensated_sum(twice, count=500) == compensated_sum(kahan_)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("captures", [False, True])
def test_as_in_the_unfused_function_when_compiled(captures):
    def through_a_capture(function):
        return lambda a, b: function(a, b)

    fused = [fuse(through_a_capture(f) if captures else f) for f in FUNCTIONS]
    all_of = torch.compile(
        lambda pairs: [f(*pair) for f, pair in zip(fused, pairs, strict=True)], fullgraph=True
    )
    actual = all_of([operands(torch.bfloat16) for _ in FUNCTIONS])
    assert_close(actual, [f(*operands(torch.bfloat16)) for f in FUNCTIONS], rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_a_wider_total_divides_halves_unrounded(mode, device):
    divide = singe_ops.fuse(lambda x, terms: torch.div(x, terms.sum(), rounding_mode=mode))
    x = torch.tensor([1000, 2000, 3], dtype=torch.float16, device=device)
    assert divide(x, torch.tensor([1.0004, 0], device=device)).tolist() == [999, 1999, 2]
