"""Inputs that have broken other kernel libraries, each reduced from a public bug report."""

from math import inf, nan

import pytest
import torch
from torch import bfloat16, float16, int32, uint8

import singe_ops
from tests.support.backends import on
from tests.support.compare import assert_within
from tests.support.tensors import Maker
from tests.table import Sample, op_named


@pytest.fixture
def tensor(device):
    return lambda data, dtype=None: torch.tensor(data, dtype=dtype, device=device)


def assert_is(actual, expected, dtype=None):
    assert_within(actual, torch.tensor(expected, dtype=dtype))


def test_copy_between_two_offset_views(device):
    buffer = torch.zeros(5, device=device)
    singe_ops.copy_(buffer[1:3], torch.arange(1.0, 7.0, device=device)[1:3])
    assert buffer.tolist() == [0, 2, 3, 0, 0]


def test_whole_packs_at_a_misaligned_address(device):
    v = torch.ones(1025, dtype=bfloat16, device=device)[1:]
    assert_is(singe_ops.add(v, v), [2] * 1024, bfloat16)


def test_concat_keeps_channels_last_only_if_all_inputs_have_it(device):
    plain = torch.ones(2, 3, 4, 5, device=device)
    last = plain.contiguous(memory_format=torch.channels_last)
    assert singe_ops.concat([last, last]).stride() == (60, 1, 15, 3)
    assert singe_ops.concat([last, plain]).stride() == (60, 20, 5, 1)


def test_a_mask_larger_than_its_input(tensor):
    mask = tensor([[True, False], [False, True]])
    assert_is(singe_ops.masked_fill(tensor([[1.0, 2]]), mask, 9), [[9.0, 2], [1, 9]])


def test_reflect_pad_of_65536_rows(device):
    op_named("pad_reflect").check(Sample(Maker()((65536, 2)), (1, 1), "reflect"), device)


@on("portable", "cuda")
@pytest.mark.parametrize("long_dim", range(4))
def test_more_than_65535_in_any_dim(long_dim, device):
    """That is the limit of a grid's y and z."""
    x = Maker(torch.int8)(tuple(65537 if dim == long_dim else 2 for dim in range(4)))
    for label, arguments in {
        "concat": ([x, x], 2),
        "repeat_kv": (x, 2),
        "permute": (x, (3, 2, 1, 0)),
        "pad_reflect": (x, (1, 1, 1, 0), "reflect"),
        "add": (x, x[:1, :, :1]),
        "sum": (x, (1, 3)),
        "argmax": (x, 2),
    }.items():
        op_named(label).check(Sample(*arguments), device)


def test_as_many_dims_as_torch_allows(device):
    """Twelve of the 64 have a size, and no two of those merge."""
    x = torch.arange(4096).view([2, 1, 1, 1, 1] * 12 + [1] * 4)
    dims = list(reversed(range(64)))
    expected = torch.arange(4096).view([2] * 12).permute(*range(11, -1, -1)).flatten()
    assert_within(singe_ops.permute(x.to(device), dims).flatten(), expected)
    assert singe_ops.sum(x.to(device).permute(dims)).item() == sum(range(4096))


def test_sum_of_no_bools(device):
    assert_is(singe_ops.sum(torch.ones(1, 0, dtype=torch.bool, device=device)), 0)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("start", [bfloat16, torch.float32], ids=str)
def test_a_cache_that_starts_as_a_1d_empty_tensor(start, compiled, device, fresh_compiler):
    def append(cache, new):
        return singe_ops.concat([cache, new], -2)

    call = torch.compile(append, backend="aot_eager", fullgraph=True) if compiled else append
    new = torch.randn(1, 8, 3, 78, dtype=bfloat16)
    assert_within(call(torch.empty(0, dtype=start, device=device), new.to(device)), new.to(start))


def test_concat_into_one_of_its_inputs(device):
    x = torch.arange(4.0, device=device)
    with pytest.raises(RuntimeError, match="overlaps"):
        singe_ops.concat([torch.ones(2, device=device), x[:2]], out=x)
    assert x.tolist() == [0, 1, 2, 3]


def test_clamp_keeps_nan(tensor):
    assert_is(singe_ops.clamp(tensor([nan]), 0, 1), [nan])


def test_logaddexp_of_infinities(tensor):
    result = singe_ops.logaddexp(tensor([inf, -inf, inf]), tensor([inf, -inf, -inf]))
    assert_is(result, [inf, -inf, inf])


def test_logsumexp_of_minus_infinities(tensor):
    assert_is(singe_ops.logsumexp(tensor([-inf, -inf])), -inf)


def test_argmax_of_tied_integers(tensor):
    assert_is(singe_ops.argmax(tensor([2, 4, 3, 2, 4, 4], int32)), 1)


def test_whole_powers_of_negative_floats(tensor):
    assert_is(singe_ops.pow(tensor([-1.0, -2]), tensor([2.0, 3])), [1.0, -8])


@pytest.mark.parametrize("length", [1, 67], ids=["tail", "packs_and_tail"])
@pytest.mark.parametrize(("dtype", "a", "quotient"), [(bfloat16, 560, 186), (float16, 2158, 719)])
def test_floor_division_of_halves_rounds_once(dtype, a, quotient, length, tensor):
    for b in (3, tensor([3] * length, dtype)):
        result = singe_ops.div(tensor([a] * length, dtype), b, rounding_mode="floor")
        assert_is(result, [quotient] * length, dtype)


def test_a_norm_whose_squares_overflow(tensor):
    assert_is(singe_ops.vector_norm(tensor([1e20, 1, 1])), 1e20)


def test_shifts_by_more_than_the_width(tensor):
    left, right = singe_ops.bitwise_left_shift, singe_ops.bitwise_right_shift
    assert_is(left(tensor(255, uint8), tensor([32, 33], uint8)), [0, 0], uint8)
    assert_is(right(tensor([1, -8]), 64), [0, -1])
    assert_is(left(tensor(1), -1), 0)


def test_a_fill_value_must_fit_float16(tensor):
    x, mask = tensor([1.0], float16), tensor([True])
    with pytest.raises(RuntimeError, match="without overflow"):
        singe_ops.masked_fill(x, mask, -1e9)
    for value in (-inf, -65504):
        assert_is(singe_ops.masked_fill(x, mask, value), [value], float16)


def test_a_pad_may_shift_further_than_32_bits_count(device):
    x = torch.arange(4.0, device=device)[None]
    assert singe_ops.pad(x, (2**32, -(2**32)), "replicate").tolist() == [[0, 0, 0, 0]]
    assert singe_ops.pad(x, (-(2**32), 2**32), "replicate").tolist() == [[3, 3, 3, 3]]


@pytest.mark.parametrize(("shift", "gradient"), [(2**61, [4, 0, 0, 0]), (-(2**61), [0, 0, 0, 4])])
def test_the_gradient_of_such_a_pad_goes_to_one_end(shift, gradient, device):
    x = torch.zeros(1, 4, device=device, requires_grad=True)
    singe_ops.pad(x, (shift, -shift), "replicate").sum().backward()
    assert x.grad.tolist() == [gradient]


def test_a_pad_of_packed_float4_adds_zero_bytes(device):
    x = torch.tensor([7, 255], dtype=torch.uint8, device=device).view(torch.float4_e2m1fn_x2)
    assert singe_ops.pad(x, (1, 2)).view(torch.uint8).tolist() == [0, 7, 255, 0, 0]


def test_where_rounds_a_number_that_a_half_cannot_hold(device):
    x = torch.ones(2, dtype=torch.float16, device=device)
    kept = torch.tensor([True, False], device=device)
    assert singe_ops.where(kept, x, -1e9).tolist() == [1, float("-inf")]


@pytest.mark.parametrize("code", [-1, 64, 256 + 6, 2**40])
@pytest.mark.parametrize("name", ["vector_norm", "sum", "cast"])
def test_an_integer_that_names_no_dtype(name, code):
    with pytest.raises(RuntimeError, match=f"{name}: expected a torch.dtype for dtype"):
        getattr(singe_ops, name)(torch.ones(1, 8), dtype=code)


@pytest.mark.parametrize("size", [2**29, 2**32])
def test_a_reduction_over_more_elements_than_can_be_counted(size, device):
    column = torch.ones(1, 1, device=device).expand(size, 1)
    with pytest.raises(RuntimeError, match=r"at most 2\^56 elements"):
        singe_ops.fuse(lambda a, b: (a + b).sum())(column, column.t())


@pytest.mark.parametrize("mode", ["constant", "replicate", "circular"])
@pytest.mark.parametrize("amounts", [[-(2**63)] * 2, [-(2**63), 2**63 - 1]])
def test_a_pad_whose_amounts_overflow(amounts, mode, device):
    with pytest.raises(RuntimeError, match=r"at most 2\^62 either way"):
        singe_ops.pad(torch.ones(4, device=device), amounts, mode)


def test_a_fill_value_on_the_host_must_fit_too(device):
    x = torch.ones(4, dtype=float16, device=device)
    with pytest.raises(RuntimeError, match="without overflow"):
        singe_ops.masked_fill(x, x > 0, torch.tensor(-1e9))
