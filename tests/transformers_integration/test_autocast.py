"""Under CUDA's autocast, which has rules for norms and softmax, modules keep stock's dtypes."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import singe_ops
from tests.support.dispatch import autocast
from tests.table.op import tensors_in
from tests.transformers_integration.models import HEAD_DIM, build


def dtypes_by_module(layer, *args, **kwargs):
    dtypes = {}
    hooks = [
        module.register_forward_hook(
            lambda module, args, result, name=name: dtypes.update(
                {name: [x.dtype for x in tensors_in((args, result))]}
            )
        )
        for name, module in layer.named_modules()
        # A hook on an activation or on the norm after attention would keep it from being fused.
        if name in ("", "input_layernorm", "self_attn", "self_attn.k_norm", "mlp")
    ]
    layer(*args, **kwargs)
    for hook in hooks:
        hook.remove()
    return dtypes


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_layer_on_fake_cuda_tensors(family, dtype):
    model = build(family, "eager")
    layer = model.model.layers[0]
    with FakeTensorMode(), torch.no_grad(), autocast("cuda"):

        def fake(*shape):
            return torch.empty(shape, dtype=dtype, device="cuda")

        for module in layer.modules():
            for name, parameter in module.named_parameters(recurse=False):
                module._parameters[name] = fake(*parameter.shape)
        x, table = fake(2, 5, model.config.hidden_size), fake(2, 5, HEAD_DIM)
        options = {"position_embeddings": (table, table), "attention_mask": fake(2, 1, 5, 5)}
        expected = dtypes_by_module(layer, x, **options)
        assert singe_ops.patch(model).left == {}
        assert dtypes_by_module(layer, x, **options) == expected
