"""What `fuse` refuses, and how it says so."""

# ruff: noqa: E501 (the pinned texts are not wrapped)

import re

import pytest
import torch
from expecttest import assert_expected_inline

from singe_ops import fuse


def error_of(function, *args):
    """The error of a fused call. Where it names this file, the place becomes `HERE`."""
    with pytest.raises((RuntimeError, TypeError, IndexError, ZeroDivisionError)) as caught:
        fuse(function)(*args or [torch.ones(2, 3)])
    text = re.sub(rf"{re.escape(__file__)}:\d+", "HERE", str(caught.value))
    return f"{caught.type.__name__}: {text}"


def test_an_error_names_the_line_of_the_operation():
    def helper(x):
        y = x + 1
        return torch.sort(y)

    line = helper.__code__.co_firstlineno + 2
    with pytest.raises(NotImplementedError, match=rf"`sort`.*{re.escape(__file__)}:{line}\)"):
        fuse(lambda x: helper(x) * 2)(torch.ones(3))


def test_operations_that_cannot_be_fused():
    functions = [
        lambda x: x @ x,
        lambda x: x[x > 0],
        lambda x: x.view(torch.int32),
        lambda x: x + torch.rand(3, device="meta"),
        lambda x: x.flatten().add_(1),
        lambda x: x.repeat_interleave(x[0].long(), 1),
        lambda x: x.to("meta"),
        lambda x: x if x > 0 else -x,
        lambda x: x * x.item(),
        lambda x: torch.no_grad()(torch.sin)(x) * x,
        lambda x: {x.ndim},
        lambda x: torch.tensor(1.0),
    ]
    assert_expected_inline(
        "\n".join(map(error_of, functions)),
        """\
NotImplementedError: singe_ops.fuse: cannot fuse `matmul`; call it outside the fused function, and pass its result (at HERE)
NotImplementedError: singe_ops.fuse: cannot fuse indexing by a mask, whose values decide a size; use torch.where (at HERE)
NotImplementedError: singe_ops.fuse: cannot fuse `view` with these arguments (at HERE)
NotImplementedError: singe_ops.fuse: cannot make a tensor on meta, where no argument is; pass device=x.device (at HERE)
NotImplementedError: singe_ops.fuse: cannot fuse an update through `expand`, or through `reshape`, `flatten` or `contiguous`, which may give a copy; use `view` or `clone` (at HERE)
NotImplementedError: singe_ops.fuse: cannot fuse `repeat_interleave` by a tensor, whose values decide a size (at HERE)
NotImplementedError: singe_ops.fuse: cannot fuse a move from cpu to meta (at HERE)
NotImplementedError: singe_ops.fuse: cannot read a tensor's value with `__bool__`, as a branch on it does; use torch.where (at HERE)
NotImplementedError: singe_ops.fuse: cannot read a tensor's value with `item`, as a branch on it does; use torch.where (at HERE)
NotImplementedError: singe_ops.fuse: cannot fuse a function of which only a part is under `no_grad` (at HERE)
NotImplementedError: singe_ops.fuse: expected tensors, numbers, tuples, lists and dicts in the result, but got a set (at HERE)
NotImplementedError: singe_ops.fuse: expected a result to depend on a tensor, which tells the device (at HERE)""",
    )


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_backward_of_the_users_own_is_not_dropped(mode):
    """In newer versions of torch, `apply` is compiled code, and so is refused sooner."""
    with mode(), pytest.raises(NotImplementedError, match=r"autograd\.Function|Through\.apply"):
        fuse(lambda x: StraightThrough.apply(x))(torch.ones(3))


def test_a_fused_function_may_be_called_by_a_function_of_autograd():
    rounded = fuse(lambda x: x.round())

    class Around(StraightThrough):
        @staticmethod
        def forward(ctx, x):
            return rounded(x)

    assert Around.apply(torch.tensor([1.2], requires_grad=True)).tolist() == [1]


def test_a_transform_inside_is_refused():
    assert "torch.func" in error_of(lambda x: torch.vmap(torch.sum)(x))
    assert "torch.func" in error_of(torch.func.grad(lambda x: x.sum()))


def test_a_refusal_does_not_lead_to_the_functions_fallback():
    def function(x):
        try:
            return x.cumsum(0)
        except RuntimeError:
            return x

    assert "cannot fuse `cumsum`" in error_of(function)


def test_another_librarys_function_is_not_taken_for_torchs():
    def relu(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(relu, [x], x)
        return -x

    assert "cannot fuse `prims::div`" in error_of(lambda x: torch.ops.prims.div(x, x))
    assert "cannot fuse `prims::div`" in error_of(lambda x: torch.ops.prims.div.default(x, x))
    assert f"cannot fuse `{__name__}.relu`" in error_of(relu)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, other: x.to(other),
        lambda x, other: x.type_as(other),
        lambda x, other: torch.zeros_like(x, device=other.device),
    ],
)
def test_a_move_to_another_tensors_device(function):
    fused, x = fuse(function), torch.ones(2)
    torch.testing.assert_close(fused(x, x.double()), function(x, x.double()))
    with pytest.raises(NotImplementedError, match="move from cpu to meta"):
        fused(x, x.double().to("meta"))


def test_a_result_is_not_lost_in_an_argument():
    def assigns(state):
        state["m"] = state["m"] * 2

    def updates(state):
        state["m"] *= 2

    state = {"m": torch.ones(1)}
    assert "cannot store a result" in error_of(assigns, state)
    assert "cannot store a result" in error_of(lambda x, log: log.append(-x), state["m"], [])
    fuse(updates)(state)
    assert state["m"].item() == 2


def test_an_arguments_own_attribute_is_not_taken_for_missing():
    fused, x = fuse(lambda x: x * getattr(x, "lr_scale", 2)), torch.ones(1)
    assert fused(x).item() == 2
    x.lr_scale = 3
    with pytest.raises(NotImplementedError, match="own attribute `lr_scale`"):
        fused(x)


def test_mistakes_that_torch_refuses_too():
    functions = [
        lambda x: x & x,
        lambda x: x.long().add_(x),
        lambda x: x.long().add(1, alpha=0.5),
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: x.masked_fill(x, 0),
        lambda x: x.clamp(),
        lambda x: x.div(2, rounding_mode="up"),
        lambda x: x.sum(2),
        lambda x: x.sum((1, -1)),
    ]
    errors = [
        *map(error_of, functions),
        error_of(lambda a, b: a + b, torch.ones(2), torch.ones(3)),
        error_of(lambda a, b: a.add_(b), torch.ones(1), torch.ones(3)),
        error_of(lambda a, b: a.add_(b), torch.ones(3), torch.ones(3, 3)),
    ]
    assert_expected_inline(
        "\n".join(errors),
        """\
NotImplementedError: singe_ops.fuse: expected bool or integer operands for bitwise_and, but got float32 (at HERE)
RuntimeError: singe_ops.fuse: `add_` gives float32, which can't be cast to its destination's int64 (at HERE)
RuntimeError: singe_ops.fuse: expected an integer factor for int64 operands (at HERE)
RuntimeError: singe_ops.fuse: -1000000000.0 cannot be converted to float16 without overflow (at HERE)
RuntimeError: singe_ops.fuse: expected a mask of bool or uint8, but got float32 (at HERE)
RuntimeError: singe_ops.fuse: expected min or max for clamp, but both are None (at HERE)
RuntimeError: singe_ops.fuse: expected rounding_mode None, 'trunc' or 'floor', but got 'up' (at HERE)
IndexError: singe_ops.fuse: expected dim in [-2, 1], but got 2 (at HERE)
RuntimeError: singe_ops.fuse: expected each dim at most once, but got [1, -1] (at HERE)
RuntimeError: singe::fused: expected operands that broadcast, but got size 2 and size 3 at dim 0, in an operand of shape [3]
RuntimeError: singe::fused_: expected the destination to have shape [3], but got [1]
RuntimeError: singe_ops.fuse: `add_` gives 2 dims, but its destination has 1 (at HERE)""",
    )


@pytest.mark.parametrize(
    ("function", "dtype", "number"),
    [
        (lambda x, n: x.masked_fill(x > 0, n), torch.half, -1e9),
        (lambda x, n: x.masked_fill_(x > 0, n), torch.int8, 300),
        (lambda x, n: x.masked_fill(x > 0, n), torch.int32, float("nan")),
        (lambda x, n: x.fill_(n), torch.half, 65510.0),
        (lambda x, n: x.fill_(n), torch.uint8, -300),
        (lambda x, n: torch.full_like(x, n), torch.float32, 1e39),
        (lambda x, n: torch.full_like(x, n), torch.float32, 1j),
        (lambda x, n: torch.where(x < 0, x, n), torch.int8, 300),
        (lambda x, n: x.clamp(n), torch.int8, 300),
        (lambda x, n: x.clamp(0, n), torch.int8, 300),
        (lambda x, n: x.add(x, alpha=n), torch.int8, 300),
        (lambda x, n: x.addcmul(x, x, value=n), torch.int8, 300),
        (lambda x, n: x + torch.tensor(n, dtype=x.dtype), torch.int8, 300),
        (lambda x, n: x**n, torch.int8, 300),
        (lambda x, n: x**n, torch.int64, -1),
    ],
)
def test_a_number_that_does_not_fit(function, dtype, number):
    fused, x, fitting = fuse(function), torch.ones(3, dtype=dtype), type(number)(2)
    torch.testing.assert_close(fused(x.clone(), fitting), function(x.clone(), fitting))
    for call in (function, fused, lambda x, n: fuse(lambda x: function(x, n))(x)):
        with pytest.raises(RuntimeError, match=r"overflow|negative"):
            call(x, number)
    assert x.tolist() == [1] * 3


@pytest.mark.parametrize(
    ("dtype", "number"), [(torch.half, -float("inf")), (torch.half, 65504), (torch.uint8, -1)]
)
def test_a_number_that_just_fits(dtype, number):
    x = torch.ones(3, dtype=dtype)
    assert torch.equal(fuse(torch.full_like)(x, number), torch.full_like(x, number))


def test_limits():
    def deep(x):
        while True:
            x = x.sin()

    errors = [error_of(deep), error_of(sum, [torch.ones(1) for _ in range(128)])]
    assert_expected_inline(
        "\n".join(errors),
        """\
NotImplementedError: singe_ops.fuse: expected at most 2000 operations, inputs and constants (at HERE)
NotImplementedError: singe_ops.fuse: expected at most 128 inputs and outputs, but got 129 (at HERE)""",
    )


def test_a_program_at_the_limits_and_its_gradient():
    def function(tensors):
        total = tensors[0]
        for index in range(900):
            total = (total + tensors[index % len(tensors)]).sin()
        return total

    tensors = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(127)]
    results = fuse(function)(tensors), function(tensors)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in results))


def test_an_error_among_numbers_is_pythons_own_at_any_call():
    fused = fuse(lambda x, n: x * (1 / n))
    assert fused(torch.ones(1), 2).item() == 0.5
    with pytest.raises(ZeroDivisionError):
        fused(torch.ones(1), 0)
    assert fused(torch.ones(1), 4).item() == 0.25


def test_overlapping_updates_write_nothing():
    x = torch.arange(4.0)
    with pytest.raises(RuntimeError, match="overlaps"):
        fuse(lambda a, b: a.add_(b))(x[1:], x[:-1])
    assert x.tolist() == [0, 1, 2, 3]


def test_a_leaf_that_requires_grad_is_not_updated():
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fuse(lambda x: x.add_(1))(torch.ones(1, requires_grad=True))


def test_a_failed_trace_leaves_torch_as_it_was():
    with torch.no_grad():
        error_of(lambda x: x @ x)
        assert not torch.is_grad_enabled()
    assert fuse(lambda x: x + 1)(torch.ones(1)).item() == 2


def test_a_tensor_that_escapes_a_trace_cannot_be_used():
    def function(x):
        raise ValueError("rejected", x + 1)

    with pytest.raises(ValueError, match="rejected") as caught:
        fuse(function)(torch.ones(1))
    with pytest.raises(RuntimeError, match="kept from inside a fused function"):
        caught.value.args[1].sin()
