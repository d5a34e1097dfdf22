"""An error names the op, the argument, what was expected and what came, and has torch's class.

After changing a message, run this file with EXPECTTEST_ACCEPT=1 and review the difference.
"""

# ruff: noqa: E501

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import ones

import singe_ops as singe


def report(calls):
    """A line for the error of each call."""
    lines = []
    for call in calls:
        with pytest.raises(Exception, match=r"^singe") as caught:
            call()
        lines.append(f"{caught.type.__name__}: {str(caught.value).splitlines()[0]}\n")
    return "".join(lines)


def integers(*shape):
    return ones(shape, dtype=torch.int32)


def bools(*shape):
    return ones(shape, dtype=torch.bool)


def concat_mistakes():
    return [
        lambda: torch.ops.singe.concat([], out=ones(0)),
        lambda: singe.concat([ones(2), ones(())]),
        lambda: singe.concat([ones(2, 3), ones(2, 4)]),
        lambda: singe.concat([ones(2, 3), ones(3)]),
        lambda: singe.concat([ones(2, 3)], 2),
        lambda: singe.concat([ones(2), ones(2, device="meta")]),
        lambda: singe.concat([ones(2), ones(2).to(torch.float8_e5m2)]),
        lambda: singe.concat([ones(2)], out=integers(2)),
        lambda: singe.concat([ones(1).expand(2**62)] * 2),
    ]


def test_concat_messages():
    assert_expected_inline(
        report(concat_mistakes()),
        """\
ValueError: singe::concat: expected at least one tensor, but got none
RuntimeError: singe::concat: expected tensors of at least 1 dim, but tensors[1] is 0-d
RuntimeError: singe::concat: expected tensors[1] to match shape [2, 3] except in dim 0, but got [2, 4]
RuntimeError: singe::concat: expected tensors[1] to match shape [2, 3] except in dim 0, but got [3]
IndexError: singe::concat: expected dim in [-2, 1], but got 2
RuntimeError: singe::concat: expected all tensors on one device, but got cpu and meta
RuntimeError: singe::concat: float8 dtypes do not promote, but got float32 and float8_e5m2
TypeError: singe::concat: the result is float32, which can't be cast to the dtype of out, int32
RuntimeError: singe::concat: the size of the result overflows: 4611686018427387904 + 4611686018427387904
""",
    )


def copy_mistakes():
    return [
        lambda: singe.repeat_kv(ones(2, 3, 4), 2),
        lambda: singe.repeat_kv(ones(1, 2, 3, 4), 0),
        lambda: singe.repeat_kv(ones(1, 2, 3, 4), 2**62),
        lambda: singe.permute(ones(2, 3), [0]),
        lambda: singe.permute(ones(2, 3), [0, -2]),
        lambda: singe.permute(ones(2, 3), [0, 2]),
        lambda: singe.transpose(ones(3)),
        lambda: singe.slice(ones(2, 3), [0], [1, 1]),
        lambda: singe.slice(ones(2, 3), [0, 2], [1, 2]),
        lambda: singe.slice(ones(2, 3), [-1, 0], [1, 1]),
        lambda: singe.slice(ones(2, 3), [0, 0], [1, -1]),
        lambda: singe.slice(ones(3), [2**63 - 1], [2]),
        lambda: singe.pack_downsample_2d(ones(6), 2),
        lambda: singe.pack_downsample_2d(ones(6, 2), 0),
        lambda: singe.pack_downsample_2d(ones(6, 2), 4),
        lambda: singe.copy_(ones(2, 3), ones(2)),
        lambda: singe.materialize(ones(2).to_sparse()),
    ]


def test_copy_messages():
    assert_expected_inline(
        report(copy_mistakes()),
        """\
RuntimeError: singe::repeat_kv: expected x of shape [batch, heads, length, head size], but got [2, 3, 4]
RuntimeError: singe::repeat_kv: expected n_rep of at least 1, but got 0
RuntimeError: singe::repeat_kv: the size of the result overflows: 2 * 4611686018427387904
RuntimeError: singe::permute: expected 2 dims for x of shape [2, 3], but got [0]
RuntimeError: singe::permute: expected each dim once in dims, but got [0, -2]
IndexError: singe::permute: expected dims in [-2, 1], but got 2
IndexError: singe::transpose: expected dim0 in [-1, 0], but got -2
RuntimeError: singe::slice: expected 2 starts and sizes for x of shape [2, 3], but got 1 and 2
RuntimeError: singe::slice: expected a box inside x, but got start 2 and size 2 in dim 1 of size 3
RuntimeError: singe::slice: expected a box inside x, but got start -1 and size 1 in dim 0 of size 2
RuntimeError: singe::slice: expected a box inside x, but got start 0 and size -1 in dim 1 of size 3
RuntimeError: singe::slice: expected a box inside x, but got start 9223372036854775807 and size 2 in dim 0 of size 3
RuntimeError: singe::pack_downsample_2d: expected x of shape [rows, cols], but got [6]
RuntimeError: singe::pack_downsample_2d: expected a factor of at least 1, but got 0
RuntimeError: singe::pack_downsample_2d: expected a factor that divides the 6 rows of x, but got 4
RuntimeError: singe::copy_: expected src to broadcast to the shape [2, 3] of dst, but got [2]
NotImplementedError: singe::materialize: expected a plain strided tensor for x, but got torch.sparse.FloatTensor
""",
    )


def pad_mistakes():
    return [
        lambda: singe.pad(ones(3), [1]),
        lambda: singe.pad(ones(3), [1, 1, 1, 1]),
        lambda: singe.pad(ones(3), [1, 1], "mirror"),
        lambda: singe.pad(ones(3), [-2, -2]),
        lambda: singe.pad(ones(3), [3, 0], "reflect"),
        lambda: singe.pad(ones(0), [1, 1], "replicate"),
        lambda: singe.pad(ones(3), [0, 4], "circular"),
        lambda: singe.pad(ones(3), [1, 1], "reflect", 2),
        lambda: singe.pad(ones(3, dtype=torch.int8), [1, 1], value=300),
        lambda: singe.pad(ones(3), [2**62, 2**62]),
    ]


def test_pad_messages():
    assert_expected_inline(
        report(pad_mistakes()),
        """\
RuntimeError: singe::pad: expected two amounts in pad for each of at most 1 dims, but got 1
RuntimeError: singe::pad: expected two amounts in pad for each of at most 1 dims, but got 4
NotImplementedError: singe::pad: expected mode 'constant', 'reflect', 'replicate' or 'circular', but got 'mirror'
RuntimeError: singe::pad: expected pad to crop no more than there is in mode 'constant', but got (-2, -2) for dim -1 of size 3
RuntimeError: singe::pad: expected pad smaller than the size in mode 'reflect', but got (3, 0) for dim -1 of size 3
RuntimeError: singe::pad: expected at least one element before and after pad in mode 'replicate', but got (1, 1) for dim -1 of size 0
RuntimeError: singe::pad: expected pad to wrap at most once in mode 'circular', but got (0, 4) for dim -1 of size 3
RuntimeError: singe::pad: expected no value outside mode 'constant', but got 2
RuntimeError: singe::pad: value cannot be converted to int8 without overflow: 300
RuntimeError: singe::pad: the size of the result overflows: 4611686018427387907 + 4611686018427387904
""",
    )


def elementwise_mistakes():
    return [
        lambda: singe.add(ones(2, 3), ones(2)),
        lambda: singe.add(integers(2), integers(2), alpha=0.5),
        lambda: singe.sub(bools(2), ones(2)),
        lambda: singe.div(ones(2), 2, rounding_mode="up"),
        lambda: singe.pow(integers(2), -1),
        lambda: singe.hypot(integers(2), integers(2)),
        lambda: singe.bitwise_and(ones(2), 1),
        lambda: singe.clamp(ones(2)),
        lambda: singe.clamp(integers(2), max=2**40),
        lambda: singe.where(bools(2), integers(2), 2**40),
        lambda: singe.pow(integers(2), 2**32),
        lambda: singe.add(integers(2), integers(2), alpha=2**32),
        lambda: singe.masked_fill(ones(2), ones(2), 0),
        lambda: singe.masked_fill(ones(2), bools(2), ones(1)),
        lambda: singe.masked_fill(ones(2, dtype=torch.half), bools(2), -1e9),
        lambda: singe.masked_fill_(ones(2), bools(3, 2), 0),
    ]


def test_elementwise_messages():
    assert_expected_inline(
        report(elementwise_mistakes()),
        """\
RuntimeError: singe::add: expected operands that broadcast, but got size 3 and size 2 at dim 1, in an operand of shape [2]
RuntimeError: singe::add: expected an alpha of the operands' kind for int32, but got 0.5
NotImplementedError: singe::sub: expected integer or floating-point operands for sub, but got bool
RuntimeError: singe::div: expected rounding_mode None, 'trunc' or 'floor', but got 'up'
RuntimeError: singe::pow: expected an exponent of at least 0 for integers, but got -1
NotImplementedError: singe::hypot: expected floating-point operands for hypot, but got int32
NotImplementedError: singe::bitwise_and: expected bool or integer operands for bitwise_and, but got float32
RuntimeError: singe::clamp: expected min or max, but both are None
RuntimeError: singe::clamp: a bound cannot be converted to int32 without overflow: 1099511627776
RuntimeError: singe::where: a value cannot be converted to int32 without overflow: 1099511627776
RuntimeError: singe::pow: the exponent cannot be converted to int32 without overflow: 4294967296
RuntimeError: singe::add: alpha cannot be converted to int32 without overflow: 4294967296
RuntimeError: singe::masked_fill: expected a mask of bool or uint8, but got float32
RuntimeError: singe::masked_fill: expected a 0-d tensor for value, but got shape [1]
RuntimeError: singe::masked_fill: value cannot be converted to float16 without overflow: -1000000000.
RuntimeError: singe::masked_fill_: expected the destination to have shape [3, 2], but got [2]
""",
    )


def reduction_mistakes():
    return [
        lambda: singe.sum(ones(2, 3), 2),
        lambda: singe.sum(ones(2, 3), [1, -1]),
        lambda: singe.mean(integers(2)),
        lambda: singe.amax(ones(2, 0), 1),
        lambda: singe.argmax(ones(0)),
        lambda: singe.argmax(bools(2)),
        lambda: singe.vector_norm(integers(2)),
        lambda: singe.vector_norm(ones(2), 1j),
        lambda: singe.vector_norm(ones(2), torch.nan),
        lambda: singe.vector_norm(ones(2), dtype=torch.half),
        lambda: singe.vector_norm(ones(0), torch.inf),
    ]


def test_reduction_messages():
    assert_expected_inline(
        report(reduction_mistakes()),
        """\
IndexError: singe::sum: expected dim in [-2, 1], but got 2
RuntimeError: singe::sum: expected each dim once, but got dim 1 twice
NotImplementedError: singe::mean: expected floating-point operands for mean, but got int32
IndexError: singe::amax: expected the reduced dim 1 to have elements, since this reduction has no identity, but got shape [2, 0]
IndexError: singe::argmax: expected the reduced dim 0 to have elements, since this reduction has no identity, but got shape [0]
NotImplementedError: singe::argmax: expected integer or floating-point operands for argmax, but got bool
NotImplementedError: singe::vector_norm: expected a floating-point x, but got int32
RuntimeError: singe::vector_norm: expected a real ord, but got 0.+1.j
RuntimeError: singe::vector_norm: expected a number for the order of a norm, but got nan
RuntimeError: singe::vector_norm: expected a dtype that holds float32, but got float16
RuntimeError: singe::vector_norm: expected the reduced dim 0 to have elements, since ord inf has no identity, but got shape [0]
""",
    )


def attention_mistakes():
    heads, table, cache = ones(1, 2, 3, 8), ones(3, 8), ones(1, 2, 4, 8)
    return [
        lambda: singe.rope(ones(3, 8), heads, table, table),
        lambda: singe.rope(heads, ones(1, 2, 4, 8), table, table),
        lambda: singe.rope(heads, heads, ones(4, 8), table),
        lambda: singe.rope(heads, heads, ones(3, 5), ones(3, 5)),
        lambda: singe.rope(heads, heads.half(), table, table),
        lambda: singe.rms_norm(ones(()), None),
        lambda: singe.rms_norm(table, ones(3)),
        lambda: singe.rms_norm(table, integers(8)),
        lambda: singe.add_rms_norm(table, ones(8), None),
        lambda: singe.masked_softmax(table, integers(8)),
        lambda: singe.masked_softmax(ones(8), causal=True),
        lambda: singe.geglu(table, table, "erf"),
        lambda: singe.kv_append(cache, cache.clone(), heads, heads, 2),
        lambda: singe.kv_append(cache, cache.clone(), heads, heads, -1),
        lambda: singe.kv_append(cache, cache.clone(), heads, ones(1, 2, 3, 4), 0),
        lambda: singe.kv_append(cache, cache.clone(), heads, heads, ones(3)),
        lambda: singe.kv_append(cache, cache.clone(), heads, heads, integers(2)),
        lambda: singe.kv_append(cache, cache, heads, heads, 0),
    ]


def test_attention_messages():
    assert_expected_inline(
        report(attention_mistakes()),
        """\
RuntimeError: singe::rope: expected q and k of shape [batch, heads, length, head size], but got [3, 8] and [1, 2, 3, 8]
RuntimeError: singe::rope: expected k of shape [1, 2, 3, 8], but got [1, 2, 4, 8]
RuntimeError: singe::rope: expected cos of shape [3, 8], but got [4, 8]
RuntimeError: singe::rope: expected cos to have an even number of channels, at most the head size 8, but got 5
RuntimeError: singe::rope: expected k to have the dtype of q and sin that of cos, but got k of float16 and sin of float32
RuntimeError: singe::rms_norm: expected x to have a last dim, but it is 0-d
RuntimeError: singe::rms_norm: expected weight of shape [8], but got [3]
NotImplementedError: singe::rms_norm: expected a floating-point weight, but got int32
RuntimeError: singe::add_rms_norm: expected residual of shape [3, 8], but got [8]
RuntimeError: singe::masked_softmax: expected a mask of bool, uint8 or floats, but got int32
RuntimeError: singe::masked_softmax: expected x of shape [..., queries, keys] for causal, but got [8]
RuntimeError: singe::geglu: expected approximate 'none' or 'tanh', but got 'erf'
RuntimeError: singe::kv_append: expected the 3 tokens of k to fit in a cache of 4, but got start 2
RuntimeError: singe::kv_append: expected the 3 tokens of k to fit in a cache of 4, but got start -1
RuntimeError: singe::kv_append: expected v of shape [1, 2, 3, 8], but got [1, 2, 3, 4]
RuntimeError: singe::kv_append: expected positions of int64 or int32, but got float32
RuntimeError: singe::kv_append: expected positions of shape [3], but got [2]
RuntimeError: singe::kv_append: two destinations overlap
""",
    )


def destination_mistakes():
    x = ones(4)
    return [
        lambda: singe.add(x, x, out=integers(4)),
        lambda: singe.materialize(x, out=ones(4, dtype=torch.double)),
        lambda: singe.add(x, x, out=ones(4, device="meta")),
        lambda: singe.add(x, x, out=ones(1).expand(4)),
        lambda: singe.add(x[:3], 1, out=x[1:]),
        lambda: singe.add(x, ones(2, 4), out=x),
        lambda: singe.add(ones(4, requires_grad=True), 1, out=x),
    ]


def test_destination_messages():
    assert_expected_inline(
        report(destination_mistakes()),
        """\
RuntimeError: singe::add: the result is float32, which can't be cast to the dtype of out, int32
RuntimeError: singe::materialize: expected the destination to have dtype float32, but got float64
RuntimeError: singe::add: expected the destination on cpu, but got meta
RuntimeError: singe::add: expected the destination to have one place for each element, but got shape [4] with strides [0]
RuntimeError: singe::add: the destination overlaps an input of shape [3]; clone one of them first
RuntimeError: singe::add: expected the destination to have shape [2, 4], since it is also an input, but got [4]
RuntimeError: singe::add: writing to a given tensor does not support automatic differentiation, but an argument requires grad or has a tangent
""",
    )


MISTAKES = (
    concat_mistakes,
    copy_mistakes,
    pad_mistakes,
    elementwise_mistakes,
    reduction_mistakes,
    attention_mistakes,
    destination_mistakes,
)


@pytest.mark.parametrize("mistakes", MISTAKES)
def test_the_call_after_each_mistake_works(mistakes, device):
    with device:
        x = torch.arange(1000)
        for addend, mistake in enumerate(mistakes()):
            with pytest.raises(Exception, match="singe::"):
                mistake()
            assert torch.equal(singe.sum(singe.add(x, addend)), (x + addend).sum())


COUNTERPARTS = {"concat": torch.cat, "pad": F.pad, "vector_norm": torch.linalg.vector_norm}
SHARED_MISTAKES = {
    "no_tensors": ("concat", []),
    "0d_piece": ("concat", [ones(())]),
    "ragged_pieces": ("concat", [ones(2, 3), ones(2, 4)]),
    "concat_dim": ("concat", [ones(2, 3)], 2),
    "short_permutation": ("permute", ones(2, 3), [0]),
    "repeated_permutation": ("permute", ones(2, 3), [0, 0]),
    "permute_dim": ("permute", ones(2, 3), [0, 2]),
    "transpose_dim": ("transpose", ones(2, 3), 0, -3),
    "odd_pad": ("pad", ones(3), [1]),
    "pad_mode": ("pad", ones(1, 3), [1, 1], "mirror"),
    "wide_reflection": ("pad", ones(1, 3), [3, 0], "reflect"),
    "two_wraps": ("pad", ones(1, 3), [0, 4], "circular"),
    "deep_crop": ("pad", ones(3), [-2, -2]),
    "no_broadcast": ("add", ones(2, 3), ones(2)),
    "negative_power": ("pow", integers(2), -1),
    "integer_hypot": ("hypot", integers(2), integers(2)),
    "float_bits": ("bitwise_and", ones(2), ones(2)),
    "no_bounds": ("clamp", ones(2)),
    "float_mask": ("masked_fill", ones(2), ones(2), 0),
    "1d_value": ("masked_fill", ones(2), bools(2), ones(1)),
    "fill_overflow": ("masked_fill", ones(2, dtype=torch.half), bools(2), -1e9),
    "sum_dim": ("sum", ones(2, 3), 2),
    "repeated_dim": ("sum", ones(2, 3), [1, -1]),
    "empty_dim": ("amax", ones(2, 0), 1),
    "empty_whole": ("amax", ones(0)),
    "empty_argmax": ("argmax", ones(0)),
    "empty_norm": ("vector_norm", ones(0), torch.inf),
}


@pytest.mark.parametrize("mistake", SHARED_MISTAKES)
def test_the_class_is_torchs(mistake):
    name, *arguments = SHARED_MISTAKES[mistake]
    with pytest.raises(Exception) as theirs:  # whatever it is, ours must be the same
        (COUNTERPARTS.get(name) or getattr(torch, name))(*arguments)
    with pytest.raises(theirs.type):
        getattr(singe, name)(*arguments)


def test_a_wrong_python_type_is_the_error_of_torch_ops():
    """`torch.add` would raise TypeError, but `torch.ops.aten.add` does as singe does."""
    with pytest.raises(RuntimeError, match="instead found type 'str'"):
        singe.add(ones(2), "2")
