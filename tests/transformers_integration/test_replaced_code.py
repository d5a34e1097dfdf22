"""Whoever replaces a function that stock code calls is called, before the patch or after it."""

import copy
import functools

import pytest
import torch
from torch.nn import functional
from transformers import activations, cache_utils
from transformers.integrations import sdpa_attention
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.llama import modeling_llama

import singe_ops
from tests.transformers_integration.models import (
    LAYERS,
    assert_close,
    assert_same_generation,
    assert_same_training_step,
    batch,
    build,
    doubled,
    patched_copy,
    singe_ops_of,
    stock_and_patched,
)

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
SDPA, EAGER, GEMMA = ("llama", "sdpa"), ("llama", "eager"), ("gemma3", "sdpa")

FUNCTIONS = [
    (modeling_llama.LlamaRMSNorm, "forward", "model.norm", SDPA),
    (modeling_llama.LlamaRotaryEmbedding, "forward", "model.rotary_emb", SDPA),
    (modeling_llama.LlamaDecoderLayer, "forward", "model.layers.0", SDPA),
    (modeling_llama.LlamaMLP, "forward", MLP, SDPA),
    (activations.SiLUActivation, "forward", MLP, SDPA),
    (functional, "silu", MLP, SDPA),
    (modeling_llama.LlamaAttention, "forward", ATTENTION, SDPA),
    (modeling_llama, "apply_rotary_pos_emb", ATTENTION, SDPA),
    (modeling_llama, "rotate_half", ATTENTION, SDPA),
    (sdpa_attention, "repeat_kv", ATTENTION, SDPA),
    (functional, "scaled_dot_product_attention", ATTENTION, SDPA),
    (modeling_llama, "eager_attention_forward", ATTENTION, EAGER),
    (modeling_llama, "repeat_kv", ATTENTION, EAGER),
    (functional, "softmax", ATTENTION, EAGER),
    (functional, "dropout", ATTENTION, EAGER),
    (torch, "matmul", ATTENTION, EAGER),
    (modeling_gemma3.Gemma3RMSNorm, "forward", "model.norm", GEMMA),
    (modeling_gemma3.Gemma3RMSNorm, "_norm", "model.norm", GEMMA),
    (activations.GELUTanh, "forward", MLP, GEMMA),
]
each_function = pytest.mark.parametrize(("owner", "name", "left", "kind"), FUNCTIONS)


@each_function
def test_before_the_patch(monkeypatch, owner, name, left, kind):
    stock = build(*kind)
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    patched = copy.deepcopy(stock)
    report = singe_ops.patch(patched)
    assert_same_training_step(patched, stock, batch())
    assert left in report.left
    assert len(report.replaced) > LAYERS


@each_function
def test_after_the_patch(monkeypatch, owner, name, left, kind):
    (stock, patched), inputs = stock_and_patched(*kind), batch()
    counts = singe_ops_of(patched, **inputs)
    with monkeypatch.context() as replacing:
        replacing.setattr(owner, name, doubled(getattr(owner, name)))
        assert_same_training_step(patched, stock, inputs)
        assert left in singe_ops.patch(patched).left
    assert singe_ops_of(patched, **inputs) == counts


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama.LlamaRMSNorm, "forward"),
        (modeling_llama, "rotate_half"),
        (functional, "scaled_dot_product_attention"),
    ],
)
def test_after_compiling(monkeypatch, owner, name):
    torch.compiler.reset()
    stock, patched = stock_and_patched(num_hidden_layers=1)
    inputs = batch(padded=False) | {"use_cache": False}
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    assert_close(compiled(**inputs).logits, stock(**inputs).logits)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 2 * original(*args, **kwargs))
    assert_close(compiled(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("padded", [False, True])
def test_another_sdpa_gets_the_stock_arguments(monkeypatch, padded):
    """This is how `context_parallel` takes over attention."""

    def recording(*args, **kwargs):
        calls.append((args, kwargs))
        return original(*args, **kwargs)

    calls, original = [], functional.scaled_dot_product_attention
    stock, patched = stock_and_patched()
    monkeypatch.setattr(functional, "scaled_dot_product_attention", recording)
    assert_same_generation(patched, stock, batch(padded=padded), max_new_tokens=3)
    assert len(calls) == 2 * 3 * LAYERS
    assert_close(calls[: 3 * LAYERS], calls[3 * LAYERS :])


def test_another_forward_may_take_other_arguments(monkeypatch):
    _, patched = stock_and_patched()
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, *args, **kw: (args, kw))
    assert patched.model.layers[0].mlp(1, 2, scale=3) == ((1, 2), {"scale": 3})


def test_a_cache_update(monkeypatch):
    stock, patched = stock_and_patched()
    layer = cache_utils.DynamicLayer
    monkeypatch.setattr(layer, "update", doubled(layer.update))
    assert_same_generation(patched, stock, batch())


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("path", "name"), [("mlp.act_fn", "act"), ("pre_feedforward_layernorm", "_norm")]
)
def test_a_function_that_an_instance_holds(patch_first, path, name):
    stock, patched = build("gemma3"), build("gemma3")
    patched.load_state_dict(stock.state_dict())
    if patch_first:
        singe_ops.patch(patched)
    for model in (stock, patched):
        setattr(model.model.layers[0].get_submodule(path), name, torch.tanh)
    if not patch_first:
        assert len(singe_ops.patch(patched).left) == 1
    assert_same_training_step(patched, stock, batch())


def test_the_forward_of_the_patched_class(monkeypatch):
    (stock, patched), inputs = stock_and_patched(), batch()
    logits = []
    for model in (stock, patched):
        kind = type(model.model.norm)
        with monkeypatch.context() as replacing:
            replacing.setattr(kind, "forward", doubled(kind.forward))
            logits.append(model(**inputs).logits)
    assert_close(*logits)

    monkeypatch.setattr(kind, "forward", doubled(kind.forward))
    with pytest.raises(RuntimeError, match="another forward, which would be lost"):
        singe_ops.unpatch(patched)


def test_a_forward_that_is_put_under_no_grad(monkeypatch):
    mlp = modeling_llama.LlamaMLP
    monkeypatch.setattr(mlp, "forward", torch.no_grad()(mlp.forward))
    model = build()
    assert "switches gradients" in singe_ops.patch(model).left[MLP]
    assert not model.get_submodule(MLP)(torch.ones(32)).requires_grad


def test_a_wrapper_outlives_the_patch():
    stock, inputs = build(), batch()
    model = patched_copy(stock)
    for module in model.modules():
        module.forward = functools.partial(module.forward)
    singe_ops.unpatch(model)
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
