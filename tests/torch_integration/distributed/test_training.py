"""A patched model that ranks train together gets the gradients of the stock one on all the data."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.torch_integration.distributed.ranks import on_each_rank
from tests.transformers_integration.models import Dispatched, assert_close, build, patched_copy


def with_ddp(stock, mesh):
    return DistributedDataParallel(patched_copy(stock), process_group=mesh.get_group())


def with_fsdp(stock, mesh):
    model = patched_copy(stock)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gradients_of(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]


@pytest.mark.parametrize("parallel", [with_ddp, with_fsdp])
@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("qwen3", "eager")])
@on_each_rank
def test_gradients_are_those_of_the_stock_model(mesh, family, attention, parallel):
    stock = build(family, attention).train()
    model = parallel(stock, mesh)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (stock, model)]
    for tokens in torch.randint(2, 50, (2, 4, 9)):
        stock(input_ids=tokens, labels=tokens).loss.backward()
        own = tokens.chunk(mesh.size())[mesh.get_local_rank()]
        with Dispatched() as dispatched:
            model(input_ids=own, labels=own).loss.backward()
        assert {"singe::rms_norm", "singe::swiglu"} <= dispatched.counts.keys()
        assert_close(gradients_of(model), gradients_of(stock))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
