"""concat of very many inputs, which travel to the kernel as a table in its parameters."""

import itertools

import pytest
import torch

import singe_ops
from tests.support import layouts, values
from tests.support.compare import assert_same_bits
from tests.support.guard import assert_guard_intact, guarded
from tests.support.tensors import Maker
from tests.table import Sample, op_named

LAYOUTS = (layouts.dense, layouts.misaligned, layouts.gapped, layouts.transposed, layouts.stepped)


def pieces(count, dim, dtypes, domain=values.ordinary):
    """Of lengths 0 to 12. Lengths, layouts and dtypes cycle with coprime periods."""
    make = Maker(domain=domain)
    cycles = zip(range(count), itertools.cycle(LAYOUTS), itertools.cycle(dtypes))
    return [
        make((n % 13, 5) if dim == 0 else (5, n % 13), layout, dtype=dtype)
        for n, layout, dtype in cycles
    ]


def check(sample, device):
    (expected,) = op_named("concat").expected(sample)
    out = guarded(expected.shape, expected.dtype, device)
    assert_same_bits(sample.to(device).apply(singe_ops.concat, out=out), expected)
    assert_guard_intact(out)


# A table holds a power of two of pieces, and at most 512: so one with room, and several launches.
@pytest.mark.parametrize(("count", "dim"), [(200, 0), (200, 1), (1500, 1)])
def test_many_inputs(count, dim, device):
    check(Sample(pieces(count, dim, [torch.bfloat16], values.any_bits), dim), device)


@pytest.mark.sanitize
def test_many_inputs_of_mixed_dtypes(device):
    check(Sample(pieces(300, 1, [torch.float16, torch.int8, torch.float32]), 1), device)


def test_hundreds_of_inputs_take_one_launch_a_dtype():
    alike, mixed = (pieces(300, 1, dtypes) for dtypes in ([torch.half], [torch.half, torch.int8]))
    assert len(singe_ops.plan("concat", alike, 1).launches) == 1
    assert len(singe_ops.plan("concat", mixed, 1).launches) == 2


def test_each_gradient_has_the_dtype_of_its_input(device):
    a = torch.ones(2, dtype=torch.bfloat16, device=device, requires_grad=True)
    b = torch.ones(3, device=device, requires_grad=True)
    singe_ops.concat([a, b, a]).backward(torch.arange(7.0, device=device))
    assert_same_bits(a.grad, torch.tensor([5, 7], dtype=torch.bfloat16))
    assert_same_bits(b.grad, torch.tensor([2.0, 3, 4]))
