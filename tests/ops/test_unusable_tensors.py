"""A tensor that no kernel could read, being freed, missing or sparse, is refused first."""

import itertools

import pytest
import torch
from torch import ones

import singe_ops as singe
from tests.support.backends import on_kernels
from tests.table import each_op


@on_kernels
def test_a_freed_storage_is_refused_before_a_kernel_reads_it(device):
    """FSDP frees the storage under a live tensor."""
    x = ones(4, device=device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="outside its storage"):
        singe.add(x, 1)
    assert singe.add(ones(1, device=device), 1).item() == 2


@each_op(lambda op: op.name not in ("concat", "fused", "fused_"))  # these take lists
@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_a_tensor_that_is_missing_or_sparse_is_named(op):
    overload, sample = op.dispatched(op.samples()[0])
    arguments = overload._schema.arguments
    places = [i for i, argument in enumerate(arguments) if str(argument.type) == "Tensor"]
    assert places
    for place, wrong in itertools.product(places, (None, ones(2, 2).to_sparse_csr())):
        given = [*sample.args[:place], wrong, *sample.args[place + 1 :]]
        expected = rf"singe::{op.name}: expected a.* tensor for {arguments[place].name}, but got"
        with pytest.raises(RuntimeError, match=expected):
            overload(*given, **sample.kwargs)


def test_a_sparse_piece_and_a_missing_destination_are_named():
    with pytest.raises(NotImplementedError, match=r"strided tensor for tensors\[1\], but got"):
        singe.concat([ones(2), ones(2).to_sparse()])
    with pytest.raises(RuntimeError, match="singe::add: expected a tensor for out, but got None"):
        torch.ops.singe.add.out(ones(2), ones(2), out=None)
