"""What a fused function computes, however it is spelled and called."""

import concurrent.futures
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import singe_ops
from singe_ops import fuse
from tests.support.fusible import BINARY, UNARY, Pair, adam_, chain, counting_traces

singe = torch.ops.singe


@pytest.fixture
def traces():
    with counting_traces() as counter:
        yield counter


@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
def test_functions_and_methods(name):
    args = [torch.randn(3, 5) * 3, torch.randn(5)][: 1 if name in UNARY.split() else 2]
    expected = getattr(torch, name)(*args)
    assert_close(fuse(getattr(torch, name))(*args), expected, equal_nan=True)
    assert_close(fuse(lambda x, *rest: getattr(x, name)(*rest))(*args), expected, equal_nan=True)


# x and y are floats, i and j are positive integers, and n is a number.
@pytest.mark.parametrize(
    "expression",
    [
        "x + y, 2 + x, x - y, 2 - x, n - x, x * n, n * x, x / y, 2 / x, n / x, -x, +x * 1, abs(x)",
        "x // y, 7 // x, x % y, 7 % x, x**2, 2**x, n**x, i**j, i / j, i // j, i * n, i * 2",
        "x == y, x != 1, x < n, n < x, x <= y, x > y, x >= y",
        "i & j, i | 3, 3 ^ i, ~i, i << j, 1 << j, i >> 1, 64 >> j, ~(x > 0) & (y > 0)",
        "torch.add(x, y, alpha=n), x.sub(other=y, alpha=2), torch.rsub(x, y, alpha=3)",
        "torch.div(i, j, rounding_mode='trunc'), x.div(y, rounding_mode='floor')",
        "torch.addcmul(x, y, y), x.addcdiv(y, x, value=n), x.lerp(y, n), torch.lerp(x, y, y)",
        "x.clamp(min=0), x.clip(max=y), torch.clamp(x, -n, n), x.clamp_min(y), x.clamp_max(0)",
        "torch.where(x > 0, x, 0), x.where(y > 0, y), x.where(condition=y > 0, other=n)",
        "torch.where(x > 0, 1, n), x.masked_fill(y > 0, -math.inf), i.masked_fill(y > 0, n)",
        "F.silu(x), F.gelu(x), F.gelu(x, approximate='tanh'), F.relu(x), torch.special.expit(x)",
        "x.half(), x.to(torch.int32), i.type_as(x), i.to(x), x.to(dtype=i.dtype), x.bool()",
        "x.type(torch.float64), i.to(x.device, torch.float32), x.half() * y, i.byte() + j.char()",
        "torch.zeros_like(x), torch.ones_like(y, dtype=torch.int8), torch.full_like(x, n)",
        "x * torch.tensor(2.5), i * torch.tensor(n, device=i.device), x.double() * 0.1",
        "x * x.shape[-1] ** -0.5, y / (x + y).numel(), x * x.size(0), x + x.ndim",
        "x.clamp(max=torch.finfo(x.dtype).eps), x * (2 if isinstance(n, float) else 3)",
        "x * max(n, 1), x * round(n), x * math.floor(n), x * math.pow(n, 2), x * abs(-n)",
        "singe_ops.add(x, n, alpha=2), singe_ops.fma(x, n, y), singe_ops.modulo(2, x)",
        "singe_ops.where(i, x, n), singe_ops.clamp(x, y, n), singe_ops.cast(x, torch.int16)",
        "singe.mul(x, n), singe.squared_difference.default(x, y), torch.ops.aten.add.Tensor(x, y)",
        "((x - y) ** 2).sum(-1)",
        "x.mean(dim=(0, 1), keepdim=True), x * y",
        "(x * n).amax(0), torch.logsumexp(x + y, 0), x.argmin(0), (x > 0).any(0), i.prod(0)",
        "i.sum(), i.sum(dtype=torch.float64), x.max(), x.norm(), x.sum().half(), x.nansum()",
        "torch.linalg.vector_norm(x, 3, 1), x.norm(1, 1), singe_ops.sum_square(x, 1)",
        "x.sum([]), x.all([]), x.sum(0), x.sum(-1, keepdim=True), y.amax(0), x.amin((1, 0))",
        "x.sum(1).long(), i.sum(0).float(), x.argmax(1).int(), x.mean().half().double()",
        "{'a': x + 1, 'b': [x * 2, (y - 1, None)], 'c': Pair(-x, n * 2)}",
    ],
)
def test_spellings(expression):
    function = eval(f"lambda x, y, i, j, n: ({expression})")
    args = torch.randn(3, 5), torch.randn(5), torch.randint(1, 9, (3, 5)), torch.arange(1, 6), 1.5
    assert_close(fuse(function)(*args), function(*args))


def test_broadcast_strided_and_mixed_operands(device):
    a = torch.randn(70, 33, device=device).t()
    b = torch.randn(33, 71, device=device).bfloat16()[:, 1:]
    c = torch.randn(70, device=device)
    assert_close(fuse(chain)(a, b, c), chain(a, b, c))
    assert len(singe_ops.plan(fuse(chain), a, b, c).launches) == 1


def test_halves_round_once(device):
    a, b = torch.randn(2, 1000, device=device).bfloat16()
    actual = fuse(lambda a, b: (a + b) * b)(a, b)
    assert torch.equal(actual, ((a.float() + b.float()) * b.float()).bfloat16())


def test_outputs_of_different_shapes(device):
    def function(x, row):
        return x * row, row + 1, (x - row).square().sum(-1)

    args = torch.randn(6, 40, device=device), torch.randn(40, device=device)
    assert_close(fuse(function)(*args), function(*args))


def test_repeated_and_dead_work_is_removed():
    def function(x, unused):
        unused.sin()
        return x.exp() + x.exp()

    (launch,) = singe_ops.plan(fuse(function), torch.ones(4), torch.ones(9)).launches
    assert launch.program.count("exp") == 1
    assert "sin " not in launch.program
    assert launch.program.count("tensor") == 1


def test_a_cast_of_a_reduction_shares_its_launch():
    fused = fuse(lambda x: x.sum(-1).float())
    assert len(singe_ops.plan(fused, torch.ones(8, 64).half()).launches) == 1


def test_norms_of_general_orders_share_a_program():
    fused, x = fuse(lambda x, order: x.norm(order, 1)), torch.randn(8, 64, requires_grad=True)
    programs = set()
    for order in (3, 0.5, -1.5):
        programs |= {launch.program for launch in singe_ops.plan(fused, x, order).launches}
        results = fused(x, order), x.norm(order, 1)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))
    assert len(programs) == 1


def test_adam_in_place(device):
    param, m, v = torch.randn(300, device=device), *torch.zeros(2, 300, device=device)
    expected = torch.nn.Parameter(param.clone())
    optimizer = torch.optim.Adam([expected], betas=(0.8, 0.95))
    fused = fuse(adam_)
    for step in range(1, 5):
        expected.grad = torch.randn_like(param)
        optimizer.param_groups[0]["lr"] = 0.1 / step
        optimizer.step()
        assert (
            fused(param, expected.grad, m, v, lr=0.1 / step, betas=(0.8, 0.95), step=step) is None
        )
        assert_close(param, expected.detach())


def test_numbers_reach_math_without_a_new_trace(traces):
    @fuse
    def function(x, beta, step):
        return x / math.sqrt(1 - beta**step)

    for step in range(1, 5):
        actual = function(torch.ones(step, dtype=torch.float64), 0.999, step)
        assert actual[0].item() == 1 / math.sqrt(1 - 0.999**step)
    assert traces.call_count == 1


def test_one_trace_for_each_combination_of_dtypes_and_ranks(traces):
    fused = fuse(lambda x, n: x * n + x.shape[0])
    for size in range(4):
        assert_close(fused(torch.ones(size), size / 2), torch.full((size,), size / 2 + size))
    assert_close(fused(torch.ones(1), np.float32(2)), torch.tensor([3.0]))
    assert traces.call_count == 1
    for x, n in [(torch.ones(2, 2), 0.5), (torch.ones(2).long(), 0.5), (torch.ones(2).long(), 2)]:
        assert_close(fused(x, n), x * n + 2)
    assert traces.call_count == 4


@pytest.mark.parametrize(
    ("function", "numbers", "trace_count"),
    [
        (lambda x, n: x + n * x if n != 0 else -x, [0.0, 0.5, 0.0, 0.25], 2),
        (lambda x, n: x / n if n else x * 2, [2, 0, 3], 2),
        (lambda x, n: x.sum(n), [0, 1, 0, -1], 3),
        (lambda x, n: sum(x * k for k in range(n)), [2, 3, 2], 2),
        (lambda x, n: x.long() * 2**n, [2, -1, 3], 2),
        (lambda x, n: x * float(n), [1.5, 2.5, math.nan, 1.5, math.nan], 3),
        (lambda x, n: x / float(n), [0.0, -0.0, 0.0], 2),
        (lambda x, n: x * len(x) * n, [1, 2], 1),
        (lambda x, n: x if x.shape[0] > n else -x, [1, 5, 0], 2),
    ],
)
def test_a_branch_on_a_number_is_checked_at_each_call(function, numbers, trace_count, traces):
    fused = fuse(function)
    x = torch.randn(2, 3) * 9
    for n in numbers:
        assert_close(fused(x, n), function(x, n), equal_nan=True)
    assert traces.call_count == trace_count


def test_options_keywords_and_containers():
    def function(pair, bias=None, *, mode="floor", dtype=torch.float32, negate=False, **scales):
        result = torch.div(*pair, rounding_mode=mode).to(dtype) * scales.get("scale", 1)
        result = result if bias is None else result + bias["value"]
        return -result if negate else result

    fused, pair = fuse(function), Pair(torch.randn(9), torch.randn(9))
    for options in [
        {},
        {"mode": None, "negate": True},
        {"negate": False, "mode": "trunc"},
        {"dtype": torch.float64, "scale": 3},
        {"bias": {"value": pair.low}},
        {"bias": {"value": 2.0}},
    ]:
        assert_close(fused(pair, **options), function(pair, **options))


def test_the_default_dtype_is_followed():
    fused = fuse(lambda i: i / 2)
    assert fused(torch.arange(3)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert fused(torch.arange(3)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_nested_fused_functions_make_one_kernel():
    inner = fuse(lambda x, n: x.mul_(n).sin())
    outer = fuse(lambda x, n: inner(x + 1, n * 2) + x)
    x = torch.randn(8)
    assert_close(outer(x, 1.5), ((x + 1) * 3).sin() + x)
    assert len(singe_ops.plan(outer, x, 1.5).launches) == 1


def augmented(a, b):
    a += b
    a *= 2
    a **= 2
    mask = a > 1
    mask &= b > 0
    return a.masked_fill_(mask, 0)


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


@pytest.mark.parametrize(
    "function",
    [
        augmented,
        swap,
        lambda a, b: (a.add_(1), b * 2),
        lambda a, b: (b * 2, a.add_(1), b * 2),
        lambda a, b: (a.add_(1), b.mul_(3), a - b),
        lambda a, b: (a.float().neg_(), a + b),
        lambda a, b: (F.relu(a, inplace=True), b.zero_(), a + 1),
        lambda a, b: (torch.mul(a, 2, out=b), singe_ops.add(a, b, out=a)),
        lambda a, b: (a.fill_(2), b.sum()),
    ],
)
@pytest.mark.parametrize(
    "second", [torch.neg, lambda a: a, lambda a: a[:]], ids=["other", "same", "view"]
)
def test_updates_are_seen_through_every_name(function, second):
    fused, x = fuse(function), torch.randn(7)
    fused(x.clone(), x.clone())

    def outcome(function):
        a = x.clone()
        b = second(a)
        return function(a, b), a, b

    assert_close(outcome(fused), outcome(function))


def test_an_input_is_returned_as_itself():
    x, y = torch.ones(3), torch.ones(3)
    updated, unchanged, copy = fuse(lambda x, y: (x.add_(1), y, y.clone()))(x, y)
    assert updated is x
    assert unchanged is y
    assert copy.data_ptr() != y.data_ptr()
    assert x._version == 1


def test_an_update_is_rounded_to_its_destination(device):
    x, y = torch.randn(50, device=device).half(), torch.randn(50, device=device)
    expected = x.clone().add_(y)
    assert_close(fuse(lambda x, y: x.add_(y) * y)(x, y), expected * y)
    assert_close(x, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a * b).tanh() + b**2,
        lambda a, b: ((a - b) ** 2).sum(-1),
        lambda a, b: a.mul_(b).sin_() * b,
    ],
)
def test_derivatives(function):
    fused = fuse(function)
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), 3]]

    def on_a_copy(a, b):
        a = a.clone()
        return fused(a, b), a

    assert torch.autograd.gradcheck(on_a_copy, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(on_a_copy, args)


def test_an_update_carries_its_tangent():
    x, tangent = torch.randn(2, 4)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone(), tangent.clone())
        fuse(lambda x: x.mul_(x))(dual)
        assert_close(forward_ad.unpack_dual(dual).tangent, 2 * x * tangent)


def test_torch_func():
    x = torch.randn(5)
    assert_close(torch.func.grad(fuse(lambda x: x.sin().sum()))(x), x.cos())
    update = fuse(lambda x: x.mul_(x))
    assert_close(torch.func.grad(lambda x: update(x + 0).sum())(x), 2 * x)


def test_no_grad_inside_the_function():
    @fuse
    @torch.no_grad()
    def descend(param, grad, lr):
        param -= lr * grad

    param = torch.ones(3, requires_grad=True)
    descend(param, torch.ones(3), 0.25)
    assert param.tolist() == [0.75] * 3
    assert param.is_leaf
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_trace_made_without_gradients_serves_calls_with_them(mode):
    fused, x = fuse(lambda x: x * x), torch.randn(3, requires_grad=True)
    with mode():
        assert not fused(x).requires_grad
    assert_close(torch.autograd.grad(fused(x).sum(), x)[0], 2 * x)


def test_threads_trace_and_call_at_once():
    fused = fuse(chain)

    def work(rank):
        args = torch.randn(3, *[2] * (rank % 4))
        for _ in range(20):
            assert_close(fused(*args), chain(*args))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.cuda
def test_a_first_call_inside_a_cuda_graph():
    args = torch.randn(3, 1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fuse(chain)(*args)
    args.normal_()
    graph.replay()
    assert_close(result, chain(*args))


def test_a_copy_that_is_asked_for_by_position():
    x = torch.ones(1)
    assert fuse(lambda x: x.to(x.dtype, False, True).add_(1))(x).item() == 2
    assert x.item() == 1


def test_a_numbers_methods():
    fused = fuse(lambda x, n: x * n if n.is_integer() else -x)
    assert [fused(torch.ones(1), n).item() for n in (2.0, 2.5)] == [2, -1]


def test_the_first_call_imports_only_the_tracer():
    """Dynamo or sympy alone would take several times the 250 ms that a first call may."""
    script = """
import sys, torch, singe_ops
assert not {"torch._dynamo", "torch._inductor", "sympy"} & set(sys.modules)
x, before = torch.ones(3), set(sys.modules)
singe_ops.fuse(lambda x, n: (x.add_(n) * x.shape[0]).half().sum())(x, 2.0)
imported = set(sys.modules) - before
assert all(name.startswith("singe_ops.") for name in imported), imported
"""
    subprocess.run([sys.executable, "-c", script], check=True)
