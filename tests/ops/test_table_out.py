"""`out=` takes any layout, gets only its own elements written, and is checked before any write."""

import pytest
import torch

from tests.support import layouts
from tests.support.backends import on, share
from tests.support.compare import about, assert_same_bits, assert_same_strides
from tests.support.guard import assert_guard_intact, assert_unwritten, guarded
from tests.support.tensors import storage_bytes
from tests.table import each_op, elementwise, movement, op_named

each_op_with_out = each_op(lambda op: op.has_out)
DESTINATIONS = (layouts.misaligned, layouts.gapped, layouts.stepped, layouts.transposed)


def plainest(op, device):
    """The op's first sample on `device`, and its expected result."""
    sample = op.samples()[0]
    return sample.to(device), op.expected(sample)[0]


@each_op_with_out
def test_only_the_elements_of_out_are_written(op, backend, device):
    cases = [(sample, layout) for sample in op.samples() for layout in DESTINATIONS]
    for sample, layout in share(cases, backend, op.label, emulator=1, cuda=2):
        (expected,) = op.expected(sample)
        out = guarded(expected.shape, expected.dtype, device, layout)
        strides = out.stride()
        with about(f"{sample} into strides {strides}"):
            assert sample.to(device).apply(op.function, out=out) is out
            assert out.stride() == strides
            op.assert_values(out, expected)
            assert_guard_intact(out)


@on("portable", "cuda")
@each_op_with_out
def test_an_empty_out_is_resized(op, device):
    for sample in op.samples():
        (expected,) = op.expected(sample)
        out = torch.empty(0, dtype=expected.dtype, device=device)
        with about(sample):
            sample.to(device).apply(op.function, out=out)
            op.assert_values(out, expected)
            assert_same_strides(out, expected)


@on("portable", "cuda")
@each_op_with_out
def test_resizing_an_out_with_elements_warns(op, device, capfd):
    sample, expected = plainest(op, device)
    out = torch.empty(1, 1, 1, 1, 1, dtype=expected.dtype, device=device)
    sample.apply(op.function, out=out)
    # `torch.ops` leaves C++ warnings on stderr, ATen's own too.
    assert "An output with one or more elements was resized" in capfd.readouterr().err
    op.assert_values(out, expected)


@on("portable", "cuda")
@each_op(lambda op: op.has_out and (op in elementwise.OPS or op.name == "concat"))
def test_a_wider_out_receives_the_converted_result(op, device):
    sample, expected = plainest(op, device)
    out = guarded(expected.shape, torch.float64, device, layouts.gapped)
    sample.apply(op.function, out=out)
    op.assert_values(out.to(expected.dtype), expected)
    assert_same_bits(out, out.to(expected.dtype).double())  # rounded to the result's dtype first
    assert_guard_intact(out)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_a_comparison_writes_zeros_and_ones(dtype, device):
    op = op_named("lt")
    sample, expected = plainest(op, device)
    out = guarded(expected.shape, dtype, device)
    assert_same_bits(sample.apply(op.function, out=out), expected.to(dtype))


@pytest.mark.parametrize("label", ["sum", "prod", "mean", "nansum"])
def test_the_dtype_of_out_is_that_of_a_reduction(label, device):
    op = op_named(label)
    (x, dim) = op.samples(torch.float16)[0].args
    expected = op.reference(x, dim, dtype=torch.float32)
    out = guarded(expected.shape, torch.float32, device)
    op.assert_values(op.function(x.to(device), dim, out=out), expected)


@each_op(lambda op: op.has_out and op.differentiable and op in elementwise.OPS + movement.OPS)
def test_an_integer_out_refuses_a_float_result(op):
    sample, expected = plainest(op, "cpu")
    out = guarded(expected.shape, torch.int32, "cpu")
    with pytest.raises(TypeError if op.name == "concat" else RuntimeError, match="int32"):
        sample.apply(op.function, out=out)
    assert_unwritten(out)


@each_op_with_out
def test_an_out_that_overlaps_itself_is_refused(op, device):
    sample, expected = plainest(op, device)
    out = guarded(expected.shape, expected.dtype, device, layouts.expanded)
    with pytest.raises(RuntimeError, match="one place for each element"):
        sample.apply(op.function, out=out)
    assert_unwritten(out)


@each_op_with_out
def test_an_out_that_overlaps_an_input_is_refused(op, device):
    sample, expected = plainest(op, device)
    first, *others = sample.tensors
    raw = torch.zeros(4096, dtype=torch.uint8, device=device)
    # Off by a few elements, in a place that even `slice` reads.
    start = first.nbytes // 16 * 8
    shared = raw[: first.nbytes].view(first.dtype).view(first.shape).copy_(first)
    out = raw[start : start + expected.nbytes].view(expected.dtype).view(expected.shape)
    before = raw.clone()
    with pytest.raises(RuntimeError, match="overlaps an input"):
        sample.with_tensors([shared, *others]).apply(op.function, out=out)
    assert_same_bits(storage_bytes(out), before)


@on("portable", "cuda")
@each_op(lambda op: op.has_out and op in elementwise.OPS)
def test_an_elementwise_op_may_overwrite_its_input(op, device):
    sample, expected = plainest(op, device)
    if op.name == "cast":
        expected = expected.float()
        sample.args = (sample.args[0], torch.float32)
    out = next(tensor for tensor in sample.tensors if tensor.dtype == op.dtypes[0])
    op.assert_values(sample.apply(op.function, out=out), expected.to(out.dtype))


@each_op(lambda op: op.has_out and op.differentiable)
def test_out_refuses_inputs_that_need_gradients(op):
    sample, expected = plainest(op, "cpu")
    out = guarded(expected.shape, expected.dtype, "cpu")
    sample = sample.map(lambda tensor: tensor.requires_grad_(tensor.is_floating_point()))
    with pytest.raises(RuntimeError, match="does not support automatic differentiation"):
        sample.apply(op.function, out=out)
    assert_unwritten(out)


@each_op(lambda op: op.has_out or op.updates)
def test_a_write_counts_as_a_new_version(op):
    sample, expected = plainest(op, "cpu")
    more = {"out": expected} if op.has_out else {}
    written = [expected] if op.has_out else op.updated(sample)
    before = [tensor._version for tensor in written]
    sample.apply(op.function, **more)
    assert all(tensor._version > old for tensor, old in zip(written, before, strict=True))
