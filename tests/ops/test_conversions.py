"""Conversions between all dtypes give torch's bits, and promotion gives torch's dtypes."""

import itertools
import warnings

import numpy as np
import pytest
import torch

import singe_ops
from tests.support import values
from tests.support.backends import on, on_kernels, share
from tests.support.compare import about, assert_same_bits, assert_within
from tests.support.dtypes import (
    COMPLEX,
    EVERY,
    FLOAT8,
    HALVES,
    INTEGERS,
    REAL,
    WIDE_UNSIGNED,
    is_integral,
    name_of,
)
from tests.support.tensors import Maker, moved, on_cpu

each_source = pytest.mark.parametrize("source", EVERY, ids=name_of)


def every_pattern(dtype):
    bits = torch.arange(256**dtype.itemsize)
    return bits.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def rounding_boundaries():
    """Each float32 halfway between two values of a narrow float, and its two neighbours."""
    middles = []
    for dtype in (*FLOAT8, *HALVES):
        exact = every_pattern(dtype).double()
        exact = exact[exact.isfinite()].unique()
        beyond = exact[-1:] * 2 - exact[-2:-1]  # where it starts to overflow
        exact = torch.cat([-beyond, exact, beyond]) if exact[0] < 0 else torch.cat([exact, beyond])
        halfway = ((exact[:-1] + exact[1:]) / 2).float()
        middles += [halfway[:: max(len(halfway) // 500 | 1, 1)], halfway[-1:]]
    middles = torch.cat(middles)
    return torch.cat([middles, middles.nextafter(middles * 2), middles.nextafter(middles / 2)])


def inputs_of(dtype):
    if dtype in FLOAT8:
        return every_pattern(dtype)
    if dtype.is_complex:
        parts = values.special(torch.float16 if dtype == torch.complex32 else dtype.to_real())
        return torch.cartesian_prod(parts, parts).view(dtype).flatten()
    listed = [values.special(dtype), Maker(dtype, values.any_bits)((1000,))]
    if dtype in (torch.float32, torch.float64):
        listed.append(rounding_boundaries().to(dtype))
    return torch.cat(listed)


def assert_converted(actual, x, target):
    """A float beyond an integer's range has no defined value, nor has a NaN's payload."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Casting complex values to real")
        expected = x.to(target)
        reals = x.to(torch.float64)
    actual = on_cpu(actual)
    if target in INTEGERS and not is_integral(x.dtype):
        info = torch.iinfo(target)
        defined = ((reals > info.min - 1.0) & (reals < info.max + 1.0)).numpy()
        actual, expected = (torch.from_numpy(t.numpy()[defined]) for t in (actual, expected))
    with about(f"to {name_of(target)}"):
        assert_within(actual, expected)
        if target.is_floating_point:
            signs = (t.double().nan_to_num().signbit() for t in (actual, expected))
            assert_same_bits(*signs)


@on("portable", "cuda")
@each_source
def test_cast(source, backend, device):
    x = inputs_of(source)
    given = moved(x, device)
    for target in share(EVERY, backend, name_of(source), cuda=4):
        assert_converted(singe_ops.cast(given, target), x, target)


@on_kernels
@each_source
def test_cast_to_every_dtype_in_one_kernel(source, device):
    lines = ["singe-program 1 float32", f"%0 = tensor {name_of(source)}"]
    lines += [f"%{n} = cast %0 {name_of(target)}" for n, target in enumerate(EVERY, 1)]
    lines += [f"output %{n}" for n in range(1, len(EVERY) + 1)]
    x = inputs_of(source)
    results = torch.ops.singe.fused("\n".join(lines), [moved(x, device)], [])
    for target, result in zip(EVERY, results, strict=True):
        assert_converted(result, x, target)


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
def test_every_half_survives_float32(dtype, device):
    x = every_pattern(dtype)
    widened = singe_ops.cast(x.to(device), torch.float32)
    assert_within(widened, x.float())
    assert_within(singe_ops.cast(widened, dtype), x)


@pytest.mark.parametrize("name", ["where", "masked_fill", "cast"])
def test_selection_keeps_every_bit(name, device):
    """Signalling NaNs too, which a trip through float32 would quieten."""
    x = every_pattern(torch.float16).to(device)
    never = torch.zeros_like(x, dtype=torch.bool)
    arguments = {"where": (never, 0, x), "masked_fill": (x, never, 0), "cast": (x, x.dtype)}[name]
    assert_same_bits(getattr(singe_ops, name)(*arguments), x)


def test_a_dtype_without_arithmetic_still_moves(device):
    raw = Maker(torch.uint8, values.any_bits)((5, 7))
    packed = raw.to(device).view(torch.float4_e2m1fn_x2)
    assert_same_bits(singe_ops.transpose(packed).view(torch.uint8), raw.t())
    assert_same_bits(singe_ops.concat([packed, packed]).view(torch.uint8), torch.cat([raw, raw]))


def operands_of(dtypes):
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in [(2,), ()]]
    return [*tensors, True, 2, 2.5, 2j]


def test_promotion_is_torchs():
    operands = operands_of([dtype for dtype in REAL + COMPLEX if dtype not in WIDE_UNSIGNED])
    for a, b in itertools.product(operands, repeat=2):
        if torch.is_tensor(a) or torch.is_tensor(b):
            expected = torch.result_type(a, b)
            if name_of(expected) == "bcomplex32":  # new in torch 2.14; complex64 holds its values
                expected = torch.complex64
            assert singe_ops.add(a, b).dtype == expected, (a, b)


@pytest.mark.parametrize("unsigned", WIDE_UNSIGNED, ids=name_of)
def test_wide_unsigned_integers_promote_as_in_numpy(unsigned):
    for other in (*INTEGERS, torch.bool):
        a, b = values.special(unsigned)[:, None], values.special(other)
        assert_within(singe_ops.add(a, b), torch.from_numpy(np.add(a.numpy(), b.numpy())))


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16], ids=name_of)
def test_integers_become_the_default_float(default, device):
    x = torch.tensor([1, 2, 3], device=device)
    torch.set_default_dtype(default)
    try:
        results = [singe_ops.div(x, 2), singe_ops.mul(x, 0.5)]
    finally:
        torch.set_default_dtype(torch.float32)
    for result in results:
        assert_within(result, torch.tensor([0.5, 1, 1.5], dtype=default))


def test_a_number_keeps_float32_precision_beside_a_half(device):
    x = torch.tensor([60000.0], dtype=torch.float16, device=device)
    assert_within(singe_ops.mul(x, 1e-9), torch.tensor([6e-5], dtype=torch.float16))


def test_a_compared_number_is_rounded_to_the_half(device):
    assert singe_ops.eq(torch.tensor([0.1], dtype=torch.float16, device=device), 0.1).item()


def test_the_largest_uint64_is_a_number_too(device):
    x = moved(torch.tensor([0, 2**63], dtype=torch.uint64), device)
    assert singe_ops.bitwise_xor(x, 2**64 - 1).tolist() == [2**64 - 1, 2**63 - 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_fma_rounds_once(dtype, device):
    eps = torch.finfo(dtype).eps
    a, b, c = (torch.tensor([v], dtype=dtype, device=device) for v in (1 + eps, 1 - eps, -1))
    assert singe_ops.fma(a, b, c).item() == -(eps**2)
