"""What a patched layer spares a training step: saved activations, a residual add and casts."""

import contextlib

import pytest
import torch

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

INTERMEDIATE = 48


def saved_by(tensor):
    """The tensors that the nodes behind `tensor` hold for torch's ops and for Python functions."""
    nodes, saved = [tensor.grad_fn], {}
    for node in nodes:
        nodes += {each for each, _ in node.next_functions if each and each not in nodes}
        names = [name for name in dir(node) if name.startswith("_saved_")]
        for value in (*getattr(node, "saved_tensors", ()), *(getattr(node, n) for n in names)):
            if torch.is_tensor(value):
                saved[value.data_ptr()] = value
    return list(saved.values())


@on("portable", "cuda")
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh"])
def test_the_gate_is_computed_again_and_the_last_add_is_the_matmuls(device, activation):
    stock, model = stock_and_patched(device=device, hidden_act=activation)
    inputs = batch(device, padded=False)
    assert_same_training_step(model, stock, inputs)
    with Dispatched() as dispatched:
        hidden = model.model(**inputs).last_hidden_state
    assert dispatched.counts["aten::addmm_"] == LAYERS
    wide = [x for x in saved_by(hidden) if x.numel() == 3 * 9 * INTERMEDIATE]
    assert len(wide) == 2 * LAYERS  # the gate, and what it multiplies


@on("portable", "cuda")
def test_the_matmuls_add_up_the_gradient_of_a_shared_input(device):
    _, model = stock_and_patched(device=device)
    loss = model(**batch(device, padded=False)).logits.sum()
    with Dispatched() as dispatched:
        loss.backward()
    assert dispatched.counts["aten::addmm_"] == 3 * LAYERS  # keys, values and what the gate takes


def test_second_and_forward_derivatives_are_the_stock_ones():
    def derivatives(model):
        x = embedded.clone().requires_grad_()
        weights = [x, *model.model.layers[0].parameters()]

        def loss(x):
            return model(inputs_embeds=x, labels=tokens).loss

        first = torch.autograd.grad(loss(x), weights, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), weights)
        with torch.autograd.forward_ad.dual_level():
            dual = loss(torch.autograd.forward_ad.make_dual(x, embedded))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return second, tangent, torch.func.grad(loss)(embedded)

    stock, model = stock_and_patched(attention="eager")
    embedded, tokens = torch.randn(3, 9, 32), batch(padded=False)["input_ids"]
    assert_close(derivatives(model), derivatives(stock))


@pytest.mark.parametrize(
    "name", ["mlp", "mlp.down_proj", "self_attn.k_proj", "post_attention_layernorm"]
)
def test_a_hook_is_called_and_what_it_keeps_is_not_overwritten(name):
    def hook(module, args, result):
        kept.append((args[0], args[0].clone()))
        return 2 * result

    kept, models = [], stock_and_patched()
    for model in models:
        model.model.layers[0].get_submodule(name).register_forward_hook(hook)
    assert_same_training_step(*models, batch())
    assert len(kept) == 2
    assert all(torch.equal(*pair) for pair in kept)


def test_a_replaced_linear_is_called(monkeypatch):
    models = stock_and_patched(initializer_range=0.05)
    monkeypatch.setattr(torch.nn.functional, "linear", doubled(torch.nn.functional.linear))
    assert_same_training_step(*models, batch())


@on("portable", "cuda")
@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_autocast_is_as_accurate_as_stock_with_fewer_casts(device, family, checkpoints):
    def run(model, mode):
        if checkpoints:
            model.train().gradient_checkpointing_enable()
        with Dispatched() as dispatched, mode:
            logits = model(**inputs).logits
        gradients = torch.autograd.grad(logits.float().sin().mean(), list(model.parameters()))
        flat = torch.cat([each.flatten() for each in gradients])
        return logits.detach(), flat, dispatched.counts["aten::_to_copy"]

    stock, model = stock_and_patched(family, device=device, initializer_range=0.05)
    inputs, autocast = batch(device, padded=False), torch.autocast(device.type, torch.bfloat16)
    exact, theirs, ours = (
        run(stock, contextlib.nullcontext()),
        run(stock, autocast),
        run(model, autocast),
    )
    for index in range(2):
        assert ours[index].dtype == theirs[index].dtype
        assert (ours[index] - exact[index]).norm() < 1.5 * (theirs[index] - exact[index]).norm()

    # A hook on a norm sees float32, which each projection then has to cast.
    dtypes = []
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda _, args, x: dtypes.append(x.dtype))
    assert run(model, autocast)[2] == ours[2] + 3 * LAYERS
    assert set(dtypes) == {torch.float32}
