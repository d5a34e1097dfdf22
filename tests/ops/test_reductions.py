"""What must hold of a reduction however its work is divided among threads and blocks."""

import itertools
import math
import re

import numpy as np
import pytest
import torch

import singe_ops
from tests.support import layouts, values
from tests.support.backends import on_kernels, share
from tests.support.compare import assert_same_bits, assert_within
from tests.support.tensors import Maker, moved
from tests.table import Sample, op_named

# The dims of four-dimensional inputs. Each size is different, so that no two can be swapped.
SHAPE = (3, 5, 4, 18)
AXIS_SETS = [dims for count in range(1, 5) for dims in itertools.combinations(range(4), count)]
LAYOUTS = {
    "dense": layouts.dense,
    "channels_last": layouts.channels_last,
    "transposed": layouts.transposed,
    "gapped": layouts.gapped,
    "stepped": layouts.stepped,
    "expanded": layouts.expanded,
}

# So long that blocks share each output, in the emulator and on a GPU.
LONG = 100_003
each_direction = pytest.mark.parametrize("dim", [1, 0], ids=["along_rows", "down_columns"])


def lanes(rows, dim, device):
    """`rows` as the input of a reduction over `dim`, which is or is not the fastest."""
    return (rows if dim == 1 else rows.t().contiguous()).to(device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("label", "dtype"), [("sum", torch.int16), ("logsumexp", torch.float32)])
def test_every_axis_set(label, dtype, layout, backend, device):
    op, x = op_named(label), Maker(dtype)(SHAPE, LAYOUTS[layout])
    most = {} if label == "sum" else {"emulator": 1, "cuda": 3}
    for dims in share(AXIS_SETS, backend, layout, **most):
        op.check(Sample(x, dims, keepdim=len(dims) == 2), device)


def firsts_and_later_copies():
    """Where each of 8 rows has its first winner, and a mask of those and of later winners."""
    first = torch.tensor([0, 3, 255, 1024, 33_333, 65_536, LONG - 2, LONG - 1])
    position = torch.arange(LONG)
    later = (position > first[:, None]) & ((position % 97 == 0) | (position == LONG - 1))
    return first, later | (position == first[:, None])


@each_direction
@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("winner", [9.0, math.nan], ids=["tie", "nan"])
def test_the_first_winner_is_reported(winner, name, dim, device):
    first, winners = firsts_and_later_copies()
    rows = torch.rand(8, LONG)
    if math.isnan(winner):
        rows[:, 1] = math.inf  # a NaN beats even an earlier infinity
    rows = rows.masked_fill(winners, winner) * (1 if name == "argmax" else -1)
    assert_same_bits(getattr(singe_ops, name)(lanes(rows, dim, device), dim), first)


@each_direction
@pytest.mark.parametrize(("name", "worst"), [("argmax", -math.inf), ("argmin", math.inf)])
def test_a_row_of_the_identity_reports_its_start(name, worst, dim, device):
    x = lanes(torch.full((8, LONG), worst), dim, device)
    assert getattr(singe_ops, name)(x, dim).tolist() == [0] * 8


def test_a_tie_goes_to_the_first_in_logical_order_not_in_memory(device):
    x = torch.zeros(301, 333, device=device).t()
    x[1, 0] = x[0, 300] = 1
    assert singe_ops.argmax(x).item() == 300


@each_direction
@pytest.mark.parametrize("name", ["amax", "amin", "logsumexp", "vector_norm"])
def test_one_nan_anywhere_makes_the_result_nan(name, dim, device):
    first, _ = firsts_and_later_copies()
    rows = torch.rand(8, LONG)
    rows[range(1, 8), first[1:]] = math.nan
    result = getattr(singe_ops, name)(lanes(rows, dim, device), dim=dim)
    assert result.isnan().tolist() == [False] + [True] * 7


@each_direction
@pytest.mark.parametrize("name", ["logsumexp", "vector_norm"])
def test_partial_results_of_very_different_scales_combine(name, dim, device):
    """A running peak must rise, fall and start from nothing without an overflow or a NaN."""
    nothing = -math.inf if name == "logsumexp" else 0
    ramp = torch.linspace(-300, 300, LONG) if name == "logsumexp" else torch.logspace(-30, 30, LONG)
    rows = torch.stack([ramp, ramp.flip(0), ramp, ramp, ramp, ramp, ramp, ramp])
    rows[2, :-1] = rows[3, 1:] = rows[4] = nothing
    rows[5, 7] = rows[6, [7, -7]] = math.inf
    rows[7] = ramp[0]
    expected = op_named("vector_norm_2" if name == "vector_norm" else name).reference(rows, dim=1)
    result = getattr(singe_ops, name)(lanes(rows, dim, device), dim=dim)
    assert_within(result, expected, ulps=32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_accumulate_in_float32(dtype, device):
    """In a half, adding 1 stops having an effect at 2048 or 256, and float16 ends at 65504."""
    ones = torch.ones(LONG, dtype=dtype, device=device)
    assert singe_ops.mean(ones).item() == 1
    assert_same_bits(singe_ops.sum(ones[:50_001]), torch.tensor(50_001, dtype=dtype))


def test_a_long_float32_sum_does_not_drift(device):
    """Adding in order would be wrong in the fourth digit."""
    x = torch.full((1 << 20,), 0.1)
    assert_within(singe_ops.sum(x.to(device)), x.double().sum().float(), ulps=8)


@on_kernels
def test_a_split_sum_repeats_its_bits(device):
    x = moved(Maker(domain=values.ordinary)((LONG,)), device)
    first = singe_ops.sum(x)
    singe_ops.sum(-x)  # leaves other partial results in the workspace that the next call reuses
    assert_same_bits(singe_ops.sum(x), first)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "nansum", "all", "any"])
def test_an_empty_list_of_dims_means_what_it_does_in_torch(name, device):
    x = torch.tensor([[0.0, 1, 2], [3, 4, 5]])
    assert_within(getattr(singe_ops, name)(x.to(device), []), getattr(torch, name)(x, []))


@pytest.mark.sanitize
@on_kernels
@pytest.mark.parametrize("length", [160, 83], ids=["whole_packs", "ragged"])
@pytest.mark.parametrize(
    ("name", "dim", "walk"),
    [
        ("sum", (0, 1, 2), "kReduced, kStriped"),
        ("argmax", None, "kReduced, kStriped"),
        ("sum", 1, "kKept, kStriped"),
        ("sum", 2, "kReduced, k(Even|Ragged)"),
        ("sum", 0, "kKept, k(Even|Ragged)"),
    ],
)
def test_inputs_with_different_fastest_dims(name, dim, walk, length, device):
    def function(a, b):
        return getattr(a - b, name)(dim)

    a = torch.randint(-99, 99, (37, 19, length), dtype=torch.int16)
    b = torch.randint(-99, 99, (length, 19, 37), dtype=torch.int16).permute(2, 1, 0)
    fused, given = singe_ops.fuse(function), (a.to(device), b.to(device))
    assert re.search(walk, singe_ops.plan(fused, *given).launches[0].variant)
    assert torch.equal(fused(*given).cpu(), function(a, b))


@pytest.mark.parametrize("name", ["sum", "amax", "all"])
def test_a_dim_may_be_a_numpy_integer(name):
    x = torch.arange(6).view(2, 3)
    assert torch.equal(getattr(singe_ops, name)(x, np.int64(1)), getattr(torch, name)(x, 1))
