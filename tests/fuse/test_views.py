"""Views, joins and new tensors: their values, what they share, and how many launches they take."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from singe_ops import fuse, plan
from tests.support.fusible import counting_traces, rope
from tests.support.outcomes import assert_like_unfused
from tests.support.plans import H100, variants
from tests.table import Sample


def gated(x):
    value, gate = x.chunk(2, -1)
    return value * F.silu(gate)


def interleaved_rope(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return x * cos + torch.stack((-odd, even), -1).flatten(-2) * sin


def grouped_norm(x, weight):
    groups = x.view(*x.shape[:-1], 2, -1)
    normed = groups * groups.square().mean(-1, keepdim=True).rsqrt()
    return normed.view(x.shape) * weight


def causal_softmax(scores):
    positions = torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill(positions > positions[:, None], -torch.inf).softmax(-1)


def repeated_heads(x):
    batch, heads, length, width = x.shape
    return (
        x[:, :, None].expand(batch, heads, 2, length, width).sin().reshape(batch, -1, length, width)
    )


ONE_LAUNCH = {
    "gated": (gated, [(6, 32)]),
    "rope": (rope, [(2, 3, 5, 16), (5, 16), (5, 16)]),
    "interleaved_rope": (interleaved_rope, [(2, 5, 16), (5, 16), (5, 16)]),
    "grouped_norm": (grouped_norm, [(3, 5, 32), (32,)]),
    "causal_softmax": (causal_softmax, [(2, 16, 16)]),
    "repeated_heads": (repeated_heads, [(2, 3, 4, 8)]),
    "transposed_sum": (lambda x, y: (x * 2).T + y, [(8, 16), (16, 8)]),
    "modulated": (lambda x, s: F.layer_norm(x, (16,)) * (1 + s[:, None]), [(2, 3, 16), (2, 16)]),
    "centred": (lambda x: x - x.mean(-1).view(-1, 1), [(4, 16)]),
    "new": (lambda x: torch.ones(x.shape[0], 1, device=x.device) + x.new_full((3,), 2), [(4, 3)]),
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch(name, device):
    function, shapes = ONE_LAUNCH[name]
    args = [torch.randn(shape, device=device) for shape in shapes]
    assert_like_unfused(function, *args, rtol=1e-4, atol=1e-4)
    assert len(plan(fuse(function), *args).launches) == 1


def turned_halves(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., :8], sin[..., :8]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


@pytest.mark.parametrize("function", [rope, turned_halves])
def test_the_gradient_of_rope_is_one_launch(function):
    x, table = torch.empty(2, 5, 16, device="meta"), torch.empty(5, 16, device="meta")
    result = fuse(function)(x.requires_grad_(), table, table)
    assert len(variants(result.backward, Sample(torch.empty_like(result)), H100)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_swapped_halves_keep_special_values(dtype, device):
    x = torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan, -1, 2, 3]).to(dtype)
    x = torch.stack([x, x.view(torch.uint8).roll(4 * dtype.itemsize).view(dtype)])
    swapped = fuse(lambda x: torch.cat(x.chunk(2, -1)[::-1], -1))(x.to(device).requires_grad_())
    assert str(swapped.float().tolist()) == str(x.float().flip(0).tolist())


def test_new_sizes_need_no_new_trace():
    fused = fuse(lambda x, weight: rope(grouped_norm(x, weight), weight, weight)[1:])
    with counting_traces() as traces:
        for shape in [(3, 5, 8), (7, 2, 12), (2, 9, 64)] * 2:
            x, weight = torch.randn(shape), torch.randn(shape[-1])
            assert_close(fused(x, weight), fused.__wrapped__(x, weight))
    assert traces.call_count == 1


def test_numpy_and_divmod_take_sizes():
    def function(x):
        whole, rest = divmod(x.shape[0], 3)
        return x / np.sqrt(x.shape[0]) + np.float64(2) * whole + np.maximum(rest, 1)

    fused = fuse(function)
    with counting_traces() as traces:
        for x in map(torch.randn, (4, 5, 9)):
            assert_close(fused(x), function(x))
    assert traces.call_count == 1


def test_sizes_that_stop_being_equal():
    fused = fuse(lambda a, b: torch.cat((a.sin(), b), -1) * 2)
    for widths in [(4, 4), (4, 4), (4, 1), (3, 5), (6, 6)]:
        a, b = (torch.randn(2, width) for width in widths)
        assert_close(fused(a, b), torch.cat((a.sin(), b), -1) * 2)


def test_parts_that_cover_a_tensor_join_their_gradients_once():
    x = torch.randn(4, 8, requires_grad=True)
    for function in (gated, lambda x: x[:, :4] * x[:, 4:]):
        parts = {type(node).__name__ for node, _ in fuse(function)(x).grad_fn.next_functions}
        assert parts == {"SplitWithSizesBackward0"}


def test_a_returned_view_shares_memory():
    def views(x):
        y = x * 2
        return x[0], y, y.T

    x = torch.ones(2, 3)
    row, y, transposed = fuse(views)(x)
    row.add_(1), y.zero_()
    assert x[0].tolist() == [2] * 3 and not transposed.any()


def append(cache, x):
    cache[:, 2:4] = x.sin()
    return x * 2


def rotate(x):
    x[0], x[1] = x[1] * 2, x[0].clone()


def through_a_reshape(x):
    y = (x * 2).reshape(-1)
    y += 1
    return y


def through_a_view_of_a_reshape(x):
    y = (x.T * 2).reshape(4, -1)
    first = y[0]
    y[:, :2] *= 3
    return y, first + 1


def masked(x):
    x[x < 0] = 0


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (append, [(3, 6), (3, 2)]),
        (rotate, [(2, 8)]),
        (through_a_reshape, [(2, 8)]),
        (through_a_view_of_a_reshape, [(2, 8)]),
        (masked, [(2, 8)]),
        (lambda x: x.view(-1)[::3].add_(1), [(2, 8)]),
        (lambda x: x.add_(x.T * 2), [(4, 4)]),
        (lambda mean, x: mean.lerp_(x.mean(0), 0.1), [(8,), (4, 8)]),
    ],
)
def test_an_update_through_a_view_changes_the_argument(function, shapes, device):
    assert_like_unfused(function, *(torch.randn(shape, device=device) for shape in shapes))


def test_an_update_of_a_slice_is_one_launch():
    fused = fuse(lambda cache, x: cache[:, 2:4].copy_(-x))
    assert len(plan(fused, torch.ones(3, 6), torch.ones(3, 2)).launches) == 1


def test_a_parameter_is_updated_through_its_data():
    parameter = torch.nn.Parameter(torch.ones(3))
    fuse(lambda p, g: p.data.sub_(g, alpha=0.5))(parameter, torch.ones(3))
    assert parameter.tolist() == [0.5] * 3 and parameter.grad_fn is None

    @fuse
    def step(p, g):
        p.data -= g

    step(parameter, torch.ones(3))
    assert parameter.tolist() == [-0.5] * 3


def test_a_memory_format_is_followed_or_refused():
    x = torch.randn(2, 3, 4, 5).mT
    for kind in (torch.contiguous_format, torch.preserve_format):

        def function(x, kind=kind):
            return x.clone(memory_format=kind), torch.ones_like(x, memory_format=kind)

        assert_close(fuse(function)(x), function(x), check_stride=True)
    with pytest.raises(NotImplementedError, match="memory_format"):
        fuse(lambda x: x.to(memory_format=torch.channels_last))(x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.bool])
def test_a_tensor_as_the_value_of_a_new_one(dtype):
    def function(x):
        return torch.full((2,), x[0]), x.new_full((2,), x[0])

    x = torch.ones(3, dtype=dtype)
    assert_close(fuse(function)(x), function(x))


def test_what_a_reshape_may_have_copied_is_not_guessed():
    def ambiguous(x):
        y = x * 2
        y.reshape(-1).add_(1)
        return y

    with pytest.raises(NotImplementedError, match="may give a copy"):
        fuse(ambiguous)(torch.ones(2, 3))


@pytest.mark.parametrize(
    "bounds", [(5,), (2, 9, 3), (7, -2, -2), (0, 1, 0.3), (2.5,), (0,), (3, 3)], ids=str
)
def test_arange(bounds):
    function = fuse(lambda x, *bounds: torch.arange(*bounds, device=x.device))
    assert_close(function(torch.ones(1), *bounds), torch.arange(*bounds), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [None, torch.float64, torch.int16], ids=str)
def test_linspace(dtype, device):
    def function(x, *bounds):
        return torch.linspace(*bounds, dtype=dtype, device=x.device)

    fused, x = fuse(function), torch.ones(1, device=device)
    for bounds in [(0.1, 0.7, 7), (-2.5, 40.0, 6), (9.0, -3.0, 2), (4.0, 5.0, 1), (0.0, 1.0, 0)]:
        actual, expected = fused(x, *bounds).cpu(), function(x.cpu(), *bounds)
        assert_close(actual, expected)
        assert torch.equal(actual[:1], expected[:1]) and torch.equal(actual[-1:], expected[-1:])


@pytest.mark.parametrize(
    "data", [[0.5, 2, True], (7, 7), [[1], [2]], [[True, False]], [1j, 2], [], [[], []]], ids=str
)
def test_a_tensor_of_a_list(data):
    function = fuse(lambda x, data: torch.tensor(data, device=x.device))
    assert_close(function(torch.ones(1), data), torch.tensor(data), rtol=0, atol=0)


def test_a_listed_tensor_takes_no_launch(device):
    def centred(x):
        return x - torch.tensor([0.485, 0.456, 0.406], device=x.device)[:, None, None]

    x = torch.rand(2, 3, 4, 8, device=device)
    assert_like_unfused(centred, x)
    assert len(plan(fuse(centred), x).launches) == 1


def test_a_new_0d_tensor_promotes_as_one():
    def function(scale, x):
        return scale.new_ones(()) * x, scale[None].sum() * x

    args = torch.tensor(2.0, dtype=torch.float64), torch.ones(3)
    assert_close(fuse(function)(*args), function(*args))


def test_a_new_tensor_lies_on_its_device(device):
    def function(x, scale):
        return torch.arange(3, device=x.device) * scale, x.new_ones(())

    args = torch.ones(1, device=device), torch.tensor(2.0)
    assert_close(fuse(function)(*args), function(*args))
