"""Every op computes what its reference does, and touches nothing else."""

import pytest
import torch

from tests.support.backends import on, share
from tests.support.compare import about, assert_same_bits
from tests.support.dtypes import EVERY, name_of
from tests.support.tensors import Maker, byte_view, storage_bytes
from tests.table import each_op


@each_op()
def test_samples_match_the_reference(op, backend, device):
    for sample in share(op.samples(), backend, op.label, emulator=3):
        op.check(sample, device)


@each_op()
def test_other_dtypes_match_the_reference(op, backend, device):
    for dtype in share(op.dtypes[1:], backend, op.label, emulator=2, cuda=5):
        samples = [sample for sample in op.samples(dtype) if sample.tensors[0].numel()]
        for sample in share(samples, backend, f"{op}{dtype}", emulator=1, cuda=1):
            op.check(sample, device)


@each_op()
def test_a_second_call_of_one_shape_uses_its_own_operands(op, backend, device):
    """Plans are remembered by shape. Addresses and numbers must not be."""
    make = Maker(op.dtypes[0], op.domain)
    make.generator.manual_seed(1)
    make.fraction = 0.6
    pairs = zip(op.samples(), op.sampler(make), strict=True)
    for first, second in share(pairs, backend, op.label, emulator=3):
        kept = first.to(device)  # so that the second cannot get the same memory
        kept.apply(op.function)
        op.check(second, device)


@each_op(lambda op: op.public and len(op.dtypes) < len(EVERY))
def test_any_other_dtype_is_refused(op):
    for dtype in set(EVERY) - set(op.dtypes):
        with about(name_of(dtype)), pytest.raises(NotImplementedError, match=f"singe::{op.name}"):
            op.samples(dtype)[0].apply(op.function)


@each_op()
def test_inputs_are_neither_aliased_nor_written(op, backend, device):
    for sample in share(op.samples(), backend, op.label, emulator=3):
        given = sample.to(device)
        results = op.outcome(op.function, given)
        updated = op.updated(given)
        with about(sample):
            for result in results:
                is_updated = any(result is tensor for tensor in updated)
                assert is_updated or not any(
                    torch._C._is_alias_of(result, x) for x in given.tensors
                )
            for after, before in zip(given.tensors, sample.tensors, strict=True):
                raw = storage_bytes(after).to("cpu", copy=True)
                if any(after is tensor for tensor in updated):  # only its own elements may change
                    byte_view(raw, after).copy_(byte_view(storage_bytes(before), before))
                assert_same_bits(raw, storage_bytes(before))


def check_lazy_views(op, sample, twice, device):
    op.assert_outcome(op.outcome(op.function, sample.map(twice).to(device)), sample)


@on("portable", "cuda")
@each_op(lambda op: op.public and op.dtypes[0].is_floating_point)
def test_lazily_negated_views_give_their_values(op, device):
    def negated_twice(tensor):
        return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor

    check_lazy_views(op, op.samples()[0], negated_twice, device)


@each_op(lambda op: torch.complex64 in op.dtypes)
def test_lazily_conjugated_views_give_their_values(op, device):
    def conjugated_twice(tensor):
        return tensor.conj().resolve_conj().conj()

    check_lazy_views(op, op.samples(torch.complex64)[0], conjugated_twice, device)
