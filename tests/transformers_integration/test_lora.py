"""Projections with LoRA adapters, which are computed from their weights if they are plain."""

import contextlib
import copy
import functools

import peft
import pytest
import torch
from peft.tuners import lora
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from tests.support.backends import on
from tests.transformers_integration.models import (
    LAYERS,
    Dispatched,
    assert_close,
    assert_same_training_step,
    batch,
    doubled,
    stock_and_patched,
)


def config(**options):
    shared = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**shared | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options)).train()


def scaled_matmuls(model, inputs):
    with Dispatched() as dispatched:
        model(**inputs)
    return dispatched.counts["aten::addmm"]


@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 1, 3, 32)])
def test_an_mlp_takes_what_a_linear_layer_takes(shape, has_adapters):
    def run(model):
        mlp = (adapted(model) if has_adapters else model).get_decoder().layers[0].mlp
        result, trained = mlp(x), [each for each in mlp.parameters() if each.requires_grad]
        return result, torch.autograd.grad(result.sin().sum(), [x, *trained])

    x = torch.randn(shape, requires_grad=True)
    stock, model = stock_and_patched()
    assert_close(run(model), run(stock))


@on("portable", "cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_autocast_is_as_accurate_as_stock(device, dtype, checkpoints):
    def run(model, mode):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with mode:
            logits = model(**inputs, use_cache=False).logits
        trained = [each for each in model.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(logits.float().sin().mean(), trained)
        return logits.detach(), torch.cat([each.flatten() for each in gradients])

    models = stock_and_patched(device=device, initializer_range=0.05)
    stock, model = (adapted(each.to(dtype)) for each in models)
    inputs, autocast = batch(device, padded=False), torch.autocast(device.type, torch.bfloat16)
    exact = run(copy.deepcopy(stock).float(), contextlib.nullcontext())
    for ours, theirs, right in zip(run(model, autocast), run(stock, autocast), exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - right).norm() < 1.5 * (theirs - right).norm()
    with autocast:
        assert scaled_matmuls(model, inputs) == 7 * LAYERS


def test_a_wider_adapter_computes_in_its_own_dtype():
    assert scaled_matmuls(adapted(stock_and_patched()[1].bfloat16()), batch()) == 0


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    "options", [{"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}, {"lora_dropout": 1}]
)
def test_options(options):
    stock, model = (adapted(each, **options) for each in stock_and_patched("qwen2"))
    assert_same_training_step(model, stock, batch())


def hook(name):
    def add(model):
        layer = next(each for each in model.modules() if isinstance(each, lora.Linear))
        layer.get_submodule(name).register_forward_hook(lambda module, args, result: 2 * result)

    return add


def add_another(model):
    torch.manual_seed(2)
    model.add_adapter("other", config())
    model.base_model.set_adapter(["default", "other"])


CHANGES = {
    "merged": lambda model: model.merge_adapter(),
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "two": add_another,
    **{
        f"hook on {name or 'the layer'}": hook(name)
        for name in ("", "base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default")
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_followed(change):
    stock, model = map(adapted, stock_and_patched())
    inputs = batch(padded=False)
    model(**inputs)
    for each in (stock, model):
        CHANGES[change](each)
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["forward", "_cast_input_dtype"])
def test_replaced_code_is_called(monkeypatch, name):
    stock, model = map(adapted, stock_and_patched(initializer_range=0.05))
    model(**batch())
    monkeypatch.setattr(lora.Linear, name, doubled(getattr(lora.Linear, name)))
    assert_same_training_step(model, stock, batch())


def test_selective_checkpointing_may_keep_the_matmuls():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    stock, model = map(adapted, stock_and_patched())
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_same_training_step(model, stock, batch() | {"use_cache": False})
