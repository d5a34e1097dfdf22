"""The attention ops: accuracy beside the expressions they replace, long rows and known traps."""

import math

import pytest
import torch
import torch.nn.functional as F

import singe_ops
from tests.support import layouts
from tests.support.backends import on
from tests.support.compare import assert_within
from tests.support.guard import assert_guard_intact, assert_unwritten, guarded
from tests.support.processes import run_python
from tests.table.attention import projected


def llama_rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def llama_rope(q, k, cos, sin):
    def turn(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return torch.cat([turn(q), turn(k)], 1)


def causal_softmax(x):
    queries, keys = x.shape
    future = torch.ones(queries, keys, dtype=torch.bool, device=x.device).triu(keys - queries + 1)
    return (x * 0.3).masked_fill(future, -math.inf).softmax(-1)


# Ours, the expression that a model would have, and the shapes of the inputs.
REPLACEMENTS = {
    "rms_norm": (singe_ops.rms_norm, llama_rms_norm, [(32, 1024), (1024,)]),
    "rms_norm_in_passes": (singe_ops.rms_norm, llama_rms_norm, [(2, 270_000), (270_000,)]),
    "add_rms_norm": (
        lambda x, residual, weight: singe_ops.add_rms_norm(x, residual, weight)[0],
        lambda x, residual, weight: llama_rms_norm(x + residual, weight),
        [(32, 1024), (32, 1024), (1024,)],
    ),
    "rope": (
        lambda *inputs: torch.cat(singe_ops.rope(*inputs), 1),
        llama_rope,
        [(2, 4, 16, 64), (2, 2, 16, 64), (16, 64), (16, 64)],
    ),
    "softmax": (
        lambda x: singe_ops.masked_softmax(x, None, 0.3, True),
        causal_softmax,
        [(64, 512)],
    ),
    "softmax_in_passes": (
        lambda x: singe_ops.masked_softmax(x, None, 0.3, True),
        causal_softmax,
        [(2, 270_000)],
    ),
    "swiglu": (singe_ops.swiglu, lambda gate, up: F.silu(gate) * up, [(32, 512)] * 2),
    "geglu": (singe_ops.geglu, lambda x, up: F.gelu(x, approximate="tanh") * up, [(32, 512)] * 2),
}


def result_and_gradients(function, inputs, weights):
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    given = weights.to(result)
    gradients = torch.autograd.grad(result, leaves, given)
    assert torch.equal(given.cpu().double(), weights.double()), "the gradient was overwritten"
    return [tensor.detach().cpu().double() for tensor in (result, *gradients)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", REPLACEMENTS)
def test_as_accurate_as_the_torch_expression(name, dtype, device):
    """In root mean square, forward and backward. float32 may be a rounding apart either way."""
    ours, theirs, shapes = REPLACEMENTS[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    weights = torch.randn_like(theirs(*inputs))
    exact = result_and_gradients(theirs, [x.double() for x in inputs], weights)
    mine = result_and_gradients(ours, [x.to(device) for x in inputs], weights.clone())
    usual = result_and_gradients(theirs, inputs, weights.clone())
    for truth, a, b in zip(exact, mine, usual, strict=True):
        one_rounding = truth.norm() * torch.finfo(torch.float32).eps / 2
        assert (a - truth).norm() <= (b - truth).norm() + one_rounding


def test_rms_norm_of_a_transposed_matrix(device):
    x = torch.tensor([[3.0, 6], [4, 8]], device=device).t()
    assert_within(singe_ops.rms_norm(x, None), torch.tensor([[0.84853, 1.13137]] * 2), ulps=32)


def test_a_float32_weight_does_not_promote_the_result(device):
    x = torch.tensor([[3, 4]], dtype=torch.bfloat16, device=device)
    result = singe_ops.rms_norm(x, torch.tensor([1.0, 2], device=device))
    assert_within(result, torch.tensor([[0.8477, 2.2656]], dtype=torch.bfloat16))


def test_the_op_after_a_norm_of_no_rows_works(device):
    weight = torch.ones(7168, device=device)
    assert singe_ops.rms_norm(torch.ones(0, 7168, device=device), weight).shape == (0, 7168)
    assert singe_ops.sum(weight).item() == 7168


def test_float16_squares_do_not_overflow(device):
    x = torch.full((2, 8), 60000, dtype=torch.float16, device=device)
    assert_within(singe_ops.rms_norm(x, None), torch.ones(2, 8, dtype=torch.float16))


def test_softmax_of_extremes_is_torchs(device):
    """A row with every key hidden is NaN there too."""
    inf, nan = math.inf, math.nan
    x = torch.tensor([[3e38, 3e38], [-3e38, 3e38], [-inf, 0], [-inf, -inf], [inf, 0], [nan, 0]])
    assert_within(singe_ops.masked_softmax(x.to(device)), x.softmax(-1))


def test_a_hidden_nan_does_not_spread(device):
    x = torch.tensor([[1.0, math.nan, 1]], device=device)
    assert singe_ops.masked_softmax(x, x.isnan()).tolist() == [[0.5, 0, 0.5]]


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", [layouts.dense, projected], ids=["dense", "projected"])
def test_negative_positions_write_nothing(layout, device):
    """Just outside, and so far that a narrow index or an offset would wrap back in."""
    caches = [guarded((1, 2, 4, 8), torch.bfloat16, device, layout) for _ in range(2)]
    positions = torch.tensor([-1, -4, -(2**32), 1 - 2**32, -(2**61), -(2**63)], device=device)
    entries = torch.zeros(1, 2, 6, 8, dtype=torch.bfloat16, device=device)
    singe_ops.kv_append(*caches, entries, entries, positions)
    for cache in caches:
        assert_unwritten(cache)
    positions[0] = 3
    singe_ops.kv_append(*caches, entries, entries, positions)
    for cache in caches:
        assert not cache[:, :, 3].any()
        assert_guard_intact(cache[:, :, 3])


@on("portable", "emulator")
@pytest.mark.parametrize("position", [4, 2**32 + 1, 2**63 - 1])
def test_a_position_past_the_cache_fails(position, device):
    caches = [guarded((1, 2, 4, 8), torch.float32, device) for _ in range(2)]
    token = torch.zeros(1, 2, 1, 8)
    with pytest.raises((IndexError, RuntimeError), match=r"singe::kv_append: .*cache's length"):
        singe_ops.kv_append(*caches, token, token, torch.tensor([position]))
    for cache in caches:
        assert_unwritten(cache)


@pytest.mark.cuda
def test_a_position_past_the_cache_is_a_device_side_assertion():
    script = """
        import os, torch, singe_ops
        os.dup2(1, 2)
        caches, token = torch.zeros(2, 1, 1, 4, 8).cuda(), torch.ones(1, 1, 1, 8).cuda()
        singe_ops.kv_append(*caches, token, token, torch.tensor([4]).cuda())
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error)
    """
    output = run_python(script)
    assert "singe::kv_append" in output
    assert "device-side assert" in output


def turn_by_a_right_angle(function, device, **options):
    q = torch.tensor([1.0, 2, 3, 4], device=device).view(1, 1, 1, 4)
    cos, sin = torch.zeros(1, 1, 2, device=device), torch.ones(1, 1, 2, device=device)
    return function(q, q, cos, sin, **options)[0].flatten().tolist()


@pytest.mark.parametrize("function", [singe_ops.rope, singe_ops.nn.apply_rotary_pos_emb])
def test_tables_of_half_the_head_size_need_rotary_dim(function, device):
    assert turn_by_a_right_angle(function, device, rotary_dim=4) == [-3, -4, 1, 2]
    assert turn_by_a_right_angle(function, device, rotary_dim=2) == [-2, 1, 3, 4]
    with pytest.raises(RuntimeError, match=r"rotary_dim=4 if each .* rotary_dim=2 if only"):
        turn_by_a_right_angle(function, device)


def test_a_stored_call_with_such_tables_still_means_partial_rotary(device):
    assert turn_by_a_right_angle(torch.ops.singe.rope.default, device) == [-2, 1, 3, 4]


@pytest.mark.parametrize("rotary_dim", [-4, 0, 3, 6])
def test_a_rotary_dim_that_fits_neither_reading(rotary_dim):
    with pytest.raises(RuntimeError, match=r"singe::rope: expected .*rotary_dim"):
        turn_by_a_right_angle(singe_ops.rope, "cpu", rotary_dim=rotary_dim)


def test_a_bad_v_leaves_the_k_cache_unwritten(device):
    k_cache, v_cache = (guarded((1, 2, n, 8), torch.float32, device) for n in (4, 2))
    entries = torch.zeros(1, 2, 1, 8, device=device)
    with pytest.raises(RuntimeError, match="tokens of v to fit"):
        singe_ops.kv_append(k_cache, v_cache, entries, entries, 3)
    assert_unwritten(k_cache)


def test_each_sequence_has_its_position_when_the_batch_is_the_fastest_dim(device):
    caches = [torch.zeros(1, 3, 2, 4, device=device).permute(3, 0, 1, 2) for _ in range(2)]
    entries = torch.arange(1.0, 9).view(4, 1, 1, 2)
    positions = torch.tensor([[0], [1], [2], [-1]], device=device)
    singe_ops.kv_append(*caches, entries.to(device), entries.to(device), positions)
    expected = torch.zeros(4, 1, 3, 2)
    for sequence in range(3):
        expected[sequence, 0, sequence] = entries[sequence, 0, 0]
    for cache in caches:
        assert torch.equal(cache.cpu(), expected)


def test_one_cache_may_be_a_lazily_negated_view(device):
    stored, values = (torch.zeros(1, 1, 2, 2, device=device) for _ in range(2))
    token = torch.ones(1, 1, 1, 2, device=device)
    singe_ops.kv_append(torch._neg_view(stored), values, token, token, 1)
    assert stored.flatten().tolist() == [0, 0, -1, -1]
    assert values.flatten().tolist() == [0, 0, 1, 1]
