"""Every op on every combination of the values at which arithmetic goes wrong."""

import itertools

import numpy as np
import pytest
import torch

from tests.support import values
from tests.support.backends import on, on_kernels, share
from tests.support.compare import mismatches
from tests.support.dtypes import FLOATS, REAL, is_integral, name_of
from tests.support.tensors import on_cpu
from tests.table import Sample, each_op, elementwise, reductions

ARITHMETIC = [
    op
    for op in elementwise.OPS
    if op.variant != "alpha" and op.name not in ("where", "masked_fill", "masked_fill_", "cast")
]
DIVISIONS = ("div_trunc", "div_floor", "fmod", "remainder", "modulo")
# Zeros of both signs compare equal, so these may give either, as in torch.
EITHER_ZERO = ("maximum", "minimum", "clamp")
# A logarithm near 0 has the error of its argument near 1. All else must be relatively accurate.
LOGARITHMS = ("logaddexp", "logsumexp")

each_real_dtype = pytest.mark.parametrize("dtype", REAL, ids=name_of)


def real_dtypes_of(op):
    return [dtype for dtype in op.dtypes if dtype in REAL]


def grid(dtype, arity):
    special = values.special(dtype).tolist()
    columns = zip(*itertools.product(special, repeat=arity), strict=True)
    return [torch.tensor(column, dtype=dtype) for column in columns]


def grid_sample(op, dtype):
    plainest = op.samples(dtype)[0]
    return Sample(*grid(dtype, len(plainest.args)), **plainest.kwargs)


def assert_matches(op, actual, sample, signed_zeros=True):
    (expected,) = op.expected(sample)
    actual = on_cpu(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = mismatches(actual, expected, op.ulps, op.scale if op.name in LOGARITHMS else 0)
    if expected.is_floating_point() and signed_zeros and op.name not in EITHER_ZERO:
        wrong |= (expected == 0) & (actual == 0) & (actual.signbit() != expected.signbit())
    reports = [
        f"{[x[at].tolist() if torch.is_tensor(x) else x for x in sample.args]} "
        f"gives {actual[at].item()}, not {expected[at].item()}"
        for at in wrong.nonzero().flatten()[:5].tolist()
    ]
    assert not reports, f"{op} of {sample.tensors[0].dtype}, {wrong.sum()} times: {reports}"


def without_zero_divisors(sample):
    keep = sample.args[1].numpy() != 0
    return sample.map(lambda tensor: torch.from_numpy(tensor.numpy()[keep]))


@on("portable", "cuda")
@each_op(lambda op: op in ARITHMETIC)
def test_elementwise(op, backend, device):
    for dtype in real_dtypes_of(op):
        sample = grid_sample(op, dtype)
        if backend == "portable" and is_integral(dtype) and op.label in DIVISIONS:
            sample = without_zero_divisors(sample)
        assert_matches(op, sample.to(device).apply(op.function), sample)


@on("emulator")
@each_real_dtype
def test_elementwise_in_one_kernel(dtype, device):
    """The same device functions as the ops call, at the price of one compilation an arity."""
    ops = [op for op in ARITHMETIC if dtype in op.dtypes and op.name != "modulo"]
    for arity in (2, 3):
        batch = [op for op in ops if len(op.samples()[0].args) == arity]
        operands = " ".join(f"%{n}" for n in range(arity))
        lines = ["singe-program 1 float32"]
        lines += [f"%{n} = tensor {name_of(dtype)}" for n in range(arity)]
        lines += [f"%{n} = {op.label} {operands}" for n, op in enumerate(batch, arity)]
        lines += [f"output %{n}" for n in range(arity, arity + len(batch))]
        results = torch.ops.singe.fused("\n".join(lines), grid(dtype, arity), [])
        for op, result in zip(batch, results, strict=True):
            assert_matches(op, result, grid_sample(op, dtype))


@on("portable", "cuda")
@each_op(lambda op: op in ARITHMETIC and op.dtypes[0] in FLOATS and op.name != "pow")
def test_special_numbers(op, device):
    """A Python number takes another way into a kernel than a tensor does."""
    x, plainest = values.special(torch.float32), op.samples()[0]
    for number in (0.0, -0.0, 1e-45, 3e38, -np.inf, np.nan):
        sample = Sample(*[x] * (len(plainest.args) - 1), number, **plainest.kwargs)
        assert_matches(op, sample.to(device).apply(op.function), sample)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 0.5, -0.5, 2.5, np.inf, np.nan])
def test_power_of_a_number_follows_torch(exponent, device):
    """torch takes 0.5 for a square root, which differs from C's `pow` at -0 and -inf."""
    x = values.special(torch.float32)
    actual = on_cpu(torch.ops.singe.pow(x.to(device), float(exponent)))
    expected = torch.pow(x.double(), exponent).float()
    assert not mismatches(actual, expected, ulps=4).any(), (actual, expected)


@on_kernels
@each_op(lambda op: op.label in DIVISIONS)
def test_an_integer_divided_by_zero_is_zero(op, device):
    sample = op.samples(torch.int32)[0].to(device)
    sample.args[1].zero_()
    assert not sample.apply(op.function).any()


@each_op(lambda op: op.label in DIVISIONS)
def test_the_portable_path_refuses_an_integer_divided_by_zero(op):
    for dtype in (torch.int32, torch.uint32, torch.uint64):
        sample = op.samples(dtype)[0]
        sample.args[1].zero_()
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            sample.apply(op.function)


@each_op(lambda op: op in reductions.OPS)
def test_reduction_of_pairs(op, backend, device):
    dtypes = real_dtypes_of(op)
    for dtype in dtypes[:1] + share(dtypes[1:], backend, op.label, emulator=1, cuda=4):
        pairs = torch.stack(grid(dtype, 2), 1)
        if op.name == "mean":  # as in torch, it overflows where the sum does
            pairs = pairs[(pairs.abs() != torch.finfo(dtype).max).any(1)]
        order = op.samples()[0].args[1:2] if op.name == "vector_norm" else ()
        sample = Sample(pairs, *order, 1)
        assert_matches(op, sample.to(device).apply(op.function), sample, signed_zeros=False)
