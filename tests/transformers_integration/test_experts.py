"""Mixtures of experts, beyond what every named family is tested for."""

import copy

import peft
import pytest
import torch
from transformers.integrations import moe
from transformers.models.qwen3_moe import modeling_qwen3_moe

import singe_ops
from tests.support.backends import on
from tests.transformers_integration.generation.support import on_devices, outcome
from tests.transformers_integration.models import (
    assert_close,
    assert_same_training_step,
    batch,
    build,
    doubled,
    logits_and_gradients,
    ops_of,
    patched_copy,
    stock_and_patched,
)

each_kind = pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])


def experts_and_inputs(family, device="cpu", tokens=11):
    """Patched experts, and stock ones that loop over their experts. Nobody chooses expert 0."""
    stock, patched = stock_and_patched(family, "eager", device)
    stock.set_experts_implementation("eager")
    patched.set_experts_implementation("grouped_mm")
    choices = torch.rand(tokens, 5, device=device).topk(2).indices + 1
    x, weights = torch.randn(tokens, 32, device=device) * 3, torch.rand(tokens, 2, device=device)
    inputs = x.requires_grad_(), choices, weights.requires_grad_()
    return stock.model.layers[0].mlp.experts, patched.model.layers[0].mlp.experts, inputs


def derivatives(experts, inputs, order=1):
    leaves = [inputs[0], inputs[2], *experts.parameters()]
    results = [experts(*inputs)]
    for _ in range(order):
        total = sum((each / 16).sin().sum() for each in results)
        results += torch.autograd.grad(total, leaves, create_graph=order > 1)
    return results


@on("portable", "emulator", "cuda")
@each_kind
def test_results_and_gradients_against_a_loop_over_the_experts(device, family):
    stock, patched, inputs = experts_and_inputs(family, device)
    assert_close(derivatives(patched, inputs), derivatives(stock, inputs))


@each_kind
def test_second_derivatives(family):
    stock, patched, inputs = experts_and_inputs(family)
    assert_close(derivatives(patched, inputs, 2), derivatives(stock, inputs, 2))


@each_kind
def test_nothing_is_left_beside_the_matmuls_but_fused_calls(family):
    _, patched, inputs = experts_and_inputs(family)
    counts = ops_of(patched, *inputs)
    assert (counts["aten::_grouped_mm"], counts["singe::fused"]) == (2, 3)


@each_kind
def test_a_choice_past_the_last_expert_adds_nothing(family):
    stock, patched, (x, choices, weights) = experts_and_inputs(family)
    is_none = choices == 3
    expected = stock(x, choices, weights.masked_fill(is_none, 0))
    assert_close(patched(x, choices.masked_fill(is_none, patched.num_experts), weights), expected)


@on_devices
@each_kind
def test_bfloat16_is_as_accurate_as_stock(device, family):
    stock, patched, (x, choices, weights) = experts_and_inputs(family, device, tokens=200)
    x, weights = (each.detach().bfloat16().requires_grad_() for each in (x, weights))
    exact = derivatives(stock.bfloat16().float(), (x.float(), choices, weights.float()))
    stock.config._experts_implementation = "grouped_mm"
    results = [derivatives(each.bfloat16(), (x, choices, weights)) for each in (patched, stock)]
    for actual, expected, wanted in zip(*results, exact, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - wanted).norm() < 1.5 * (expected - wanted).norm()


@pytest.mark.parametrize("function", ["eager", "batched_mm", "grouped_mm"])
def test_each_of_the_stock_functions(check, function):
    stock, patched = stock_and_patched("mixtral")
    for model in (stock, patched):
        model.set_experts_implementation(function)
    assert_same_training_step(patched, stock, batch())
    check(patched, stock, batch())


def test_checkpointing_and_the_routers_loss():
    results, tokens = [], batch(padded=False)["input_ids"]
    for model in stock_and_patched("qwen3_moe", output_router_logits=True):
        model.train().gradient_checkpointing_enable()
        output = model(tokens, labels=tokens)
        output.loss.backward()
        results.append([output.loss, output.aux_loss, *(p.grad for p in model.parameters())])
    assert_close(*results)


@each_kind
def test_adapters_on_the_experts_train_and_keep_the_stock_loop_until_merged(check, family):
    def with_adapters(model):
        torch.manual_seed(1)
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=2,
            target_modules=["q_proj"],
            target_parameters=names,
            init_lora_weights=False,
        )
        return peft.get_peft_model(model, config)

    stock, patched = map(with_adapters, stock_and_patched(family, "eager"))
    assert_same_training_step(patched, stock, batch())
    check(patched, stock, batch(), takes_own_loop=False)
    check(patched.merge_and_unload(), stock.merge_and_unload(), batch())


def test_a_compiled_model():
    torch.compiler.reset()
    stock, patched = (
        model.bfloat16() for model in stock_and_patched("mixtral", num_hidden_layers=1)
    )
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    inputs = batch(padded=False) | {"use_cache": False}
    actual, expected = (logits_and_gradients(model, inputs)[0] for model in (compiled, stock))
    assert (actual - expected).norm(dim=-1).median() < 0.05 * expected.norm(dim=-1).median()


@on("portable", "emulator", "cuda")
@pytest.mark.parametrize("size", [1, 2])
def test_a_step_that_leaves_entries_of_its_list_empty(device, size):
    stock, patched = (m.model.layers[0] for m in stock_and_patched("qwen2_moe", device=device))
    x = torch.randn(1, 32, device=device).repeat(size, 1)  # All choose the same experts.
    with torch.no_grad():
        stock.mlp.experts.config._experts_implementation = "eager"
        expected = x + stock.mlp(stock.post_attention_layernorm(x[:, None]))[:, 0]
        # An expert that nobody chose is never read.
        logits = stock.mlp.gate(stock.post_attention_layernorm(x))[0]
        patched.mlp.experts.down_proj[logits[0].topk(5, largest=False).indices] = torch.nan
        assert_close(patched.mlp.decode_step(x, patched.post_attention_layernorm, x), expected)


@on_devices
def test_a_router_whose_logits_tie(device):
    stock, patched = (m.model.layers[0].mlp for m in stock_and_patched("mixtral", device=device))
    x = torch.randn(3, 32, device=device)
    with torch.no_grad():
        patched.gate.weight.zero_()
        first_two = torch.arange(2, device=device).expand(3, 2)
        expected = stock.experts(x, first_two, torch.full((3, 2), 0.5, device=device))
        assert_close(patched.decode_step(x, None), expected)


@on("portable", "emulator", "cuda")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_sequence_that_has_overflowed_leaves_the_others_their_experts(device, value):
    stock, patched = (m.model.layers[0].mlp for m in stock_and_patched("mixtral", device=device))
    stock.experts.config._experts_implementation = "eager"
    with torch.no_grad():
        x = torch.stack([stock.gate.weight[-1], torch.full((32,), value, device=device)])
        result = patched.decode_step(x, None)  # The first chooses the last expert.
        assert_close(result[0], stock(x[None, :1])[0, 0])
        assert result[1].isnan().all()


@on_devices
@pytest.mark.parametrize(("size", "is_fast"), [(16, True), (17, False)])
def test_large_batches(device, check, size, is_fast):
    stock, patched = stock_and_patched("qwen3_moe", device=device, mlp_only_layers=[0])
    inputs = {"input_ids": torch.randint(2, 50, (size, 3), device=device)}
    check(patched, stock, inputs, takes_own_loop=is_fast, max_new_tokens=3)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_qwen3_moe.Qwen3MoeSparseMoeBlock, "forward"),
        (modeling_qwen3_moe.Qwen3MoeTopKRouter, "forward"),
        (modeling_qwen3_moe.Qwen3MoeExperts, "forward"),
        (modeling_qwen3_moe.Qwen3MoeExperts, "_apply_gate"),
        (moe, "_grouped_linear"),
    ],
)
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_function_that_is_replaced(check, monkeypatch, owner, name, patch_first):
    stock = build("qwen3_moe")
    patched = patched_copy(stock) if patch_first else copy.deepcopy(stock)
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    if not patch_first:
        singe_ops.patch(patched)
    assert_same_training_step(patched, stock, batch())
    check(patched, stock, batch(), takes_own_loop=False)


def test_another_experts_function_is_called(steps, monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "negating", lambda _, x, *__: -x)
    stock, patched = stock_and_patched("mixtral")
    for model in (stock, patched):
        model.config._experts_implementation_internal = "negating"
    inputs = batch()
    assert torch.equal(outcome(patched, inputs)[0], outcome(stock, inputs)[0])
    assert not steps


def test_noise_on_the_input_keeps_its_loop(steps):
    assert (
        "noise" in singe_ops.patch(build("mixtral", router_jitter_noise=0.1).train()).generate[""]
    )
