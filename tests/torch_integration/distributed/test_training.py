"""A patched model that ranks train together gets the gradients of the stock one on all the data."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import singe_ops
from tests.support.losses import eager_head, eager_loss, loss_and_gradients
from tests.torch_integration.distributed.ranks import on_each_rank
from tests.transformers_integration.models import Dispatched, assert_close, build, patched_copy


def with_ddp(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def with_fsdp(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_a_sharded_head(model, mesh):
    fully_shard(model.lm_head, mesh=mesh)
    return with_fsdp(model, mesh)


def gradients_of(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]


@pytest.mark.parametrize("parallel", [with_ddp, with_fsdp, with_a_sharded_head])
@pytest.mark.parametrize(
    ("family", "attention", "keep_logits"), [("llama", "sdpa", False), ("qwen3", "eager", True)]
)
@on_each_rank
def test_gradients_are_those_of_the_stock_model(mesh, family, attention, keep_logits, parallel):
    stock = build(family, attention).train()
    model = patched_copy(stock)
    singe_ops.patch(model, keep_logits=keep_logits)
    model = parallel(model, mesh)
    calls_head = keep_logits or parallel is with_a_sharded_head  # whose hook gathers its weight
    loss = "singe::_cross_entropy" if calls_head else "singe::_linear_cross_entropy"
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (stock, model)]
    for tokens in torch.randint(2, 50, (2, 4, 9)):
        stock(input_ids=tokens, labels=tokens).loss.backward()
        own = tokens.chunk(mesh.size())[mesh.get_local_rank()]
        with Dispatched() as dispatched:
            model(input_ids=own, labels=own).loss.backward()
        assert {"singe::rms_norm", "singe::swiglu", loss} <= dispatched.counts.keys()
        assert_close(gradients_of(model), gradients_of(stock))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_each_rank
def test_the_losses_take_dtensors(mesh, reduction):
    target, x, weight = torch.randint(6, (8,)), torch.randn(8, 6), torch.randn(6, 6)
    for ours, theirs, tensors in [
        (singe_ops.cross_entropy, eager_loss, [x]),
        (singe_ops.linear_cross_entropy, eager_head, [x, weight]),
    ]:
        *shards, targets = (distribute_tensor(t, mesh, [Shard(0)]) for t in (*tensors, target))
        actual = loss_and_gradients(partial(ours, target=targets, reduction=reduction), shards)
        expected = loss_and_gradients(partial(theirs, target=target, reduction=reduction), tensors)
        assert_close([each.full_tensor() for each in actual], expected)
