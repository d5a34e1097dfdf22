"""Ranks that train experts or adapters together get the gradients of the stock model."""

import copy

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import singe_ops
from tests.torch_integration.distributed.conftest import ranks  # noqa: F401
from tests.torch_integration.distributed.ranks import on_each_rank
from tests.transformers_integration.models import assert_close, build


def with_adapters(model):
    torch.manual_seed(1)
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def gradients_of(model):
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in gradients]


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("has_adapters", [False, True])
@on_each_rank
def test_two_steps_of_accumulation(mesh, has_adapters, is_sharded):
    stock = build("qwen2_moe").train()
    model = copy.deepcopy(stock)
    singe_ops.patch(model, keep_logits=False)
    layers = model.model.layers
    if has_adapters:
        stock, model = with_adapters(stock), with_adapters(model)
    if is_sharded:
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    else:
        model = DistributedDataParallel(model, process_group=mesh.get_group())
    for tokens in torch.randint(2, 50, (2, 4, 9)):
        stock(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        own = tokens.chunk(mesh.size())[mesh.get_local_rank()]
        output = model(input_ids=own, labels=own, use_cache=False)
        assert output.logits is None
        output.loss.backward()
    assert_close(gradients_of(model), gradients_of(stock))
