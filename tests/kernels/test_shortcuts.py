"""Where a kernel takes a short way to a long function's result, the result is the same."""

import pytest
import torch

import singe_ops
from tests.support.backends import on_kernels
from tests.support.dtypes import name_of

ESTIMATED = ["pow", "hypot", "logaddexp", "atan2"]

each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).short().view(dtype)


def any_floats(count, device):
    """Half are of ordinary size, and half are any bits."""
    bits = torch.randint(-(2**31), 2**31, (count // 2,), device=device).int().view(torch.float32)
    return torch.cat([torch.randn(count // 2, device=device) * 3, bits])


def count_differences(actual, expected):
    same_bits = (actual == expected) & (actual.signbit() == expected.signbit())
    return (~(same_bits | (actual.isnan() & expected.isnan()))).sum()


@pytest.mark.cuda
@each_half
@pytest.mark.parametrize("name", [*ESTIMATED, "fmod", "remainder"])
def test_every_pair_of_halves_gives_torchs_float32_result_rounded(name, dtype):
    b = every_value(dtype, "cuda")
    differences = 0
    for a in b[:, None].split(2048):
        expected = getattr(torch, name)(a.float(), b.float()).to(dtype)
        differences += count_differences(getattr(singe_ops, name)(a, b), expected)
    assert differences == 0


@on_kernels
@each_half
@pytest.mark.parametrize("name", ESTIMATED)
def test_an_estimate_rounds_as_the_accurate_function_does(name, dtype, backend, device):
    function = getattr(torch, name)
    rounded = singe_ops.fuse(lambda a, b: function(a, b).to(dtype))
    a, b = (any_floats(2**26 if backend == "cuda" else 2**17, device) for _ in range(2))
    accurate = getattr(singe_ops, name)(a, b)
    assert "estimate::" in singe_ops.plan(rounded, a, b).launches[0].source
    assert count_differences(rounded(a, b), accurate.to(dtype)) == 0
    assert (
        count_differences(rounded(a.abs(), b), getattr(singe_ops, name)(a.abs(), b).to(dtype)) == 0
    )


@on_kernels
def test_float32_fmod_is_exact_on_both_sides_of_a_whole_quotient(backend, device):
    count = 2**24 if backend == "cuda" else 2**16
    b = any_floats(count, device)
    whole = torch.exp2(torch.rand(count, device=device) * 24).round()
    nudge = torch.randint(-2, 3, (count,), device=device, dtype=torch.int32)
    a = ((b * whole).view(torch.int32) + nudge).view(torch.float32)
    expected = torch.fmod(a.double(), b.double()).float()
    assert count_differences(singe_ops.fmod(a, b), expected) == 0
