"""What takes transformers' own loop, and what the report says of it."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import singe_ops
from tests.transformers_integration.generation.support import outcome, wrap
from tests.transformers_integration.models import CACHE, batch, build, doubled, stock_and_patched

GRAPHS = "one CUDA graph for each token"


def loop_of(model, **options):
    return singe_ops.patch(model, **options).generate[""]


def test_graphs_can_be_turned_off_and_on(check):
    stock, patched = stock_and_patched()
    assert loop_of(patched, graphs=False) == "transformers' own loop, because graphs is False"
    check(patched, stock, batch(), takes_own_loop=False)
    assert loop_of(patched) == GRAPHS
    check(patched, stock, batch())


def test_an_unknown_family_is_reported():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=50)
    assert "GPT2LMHeadModel.forward is not code" in loop_of(transformers.GPT2LMHeadModel(config))


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"output_hidden_states": True},
        {"max_new_tokens": 1},
    ],
    ids=str,
)
def test_requests(check, options):
    stock, patched = stock_and_patched()
    check(patched, stock, batch(), takes_own_loop=False, details={}, **options)
    check(patched, stock, batch())  # The hooks that record hidden states stay, and do no harm.


def test_a_window_of_one_token(check):
    stock, patched = stock_and_patched("mistral", sliding_window=1)
    check(patched, stock, batch(), takes_own_loop=False)


def test_an_assistant_keeps_its_loop(steps):
    stock, patched = stock_and_patched()
    inputs = {"input_ids": batch()["input_ids"][:1]}
    assisted, _ = outcome(patched, inputs, assistant_model=stock_and_patched()[1])
    assert torch.equal(assisted, outcome(stock, inputs)[0])
    assert not steps


def test_autocast(steps):
    with torch.autocast("cpu", torch.bfloat16):
        outcome(stock_and_patched()[1], batch())
    assert not steps


def test_a_cache_of_another_class(steps):
    class Subclass(transformers.DynamicCache):
        pass

    outcome(stock_and_patched()[1], batch() | {CACHE: Subclass()})
    assert not steps


@pytest.mark.parametrize("name", ["", "model", "model.layers.1", "model.layers.0.mlp.up_proj"])
def test_a_hook_sees_every_step(check, name):
    stock, patched = stock_and_patched()
    calls = []
    with patched.get_submodule(name).register_forward_hook(lambda *_: calls.append(None)):
        assert loop_of(patched).endswith(f"{name or 'the model'}: it has a hook")
        check(patched, stock, batch(), takes_own_loop=False)
    assert len(calls) == 8
    check(patched, stock, batch())


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama, "rotate_half"),
        (modeling_llama.LlamaRMSNorm, "forward"),
        (torch.nn.Linear, "forward"),
        (torch.nn.functional, "scaled_dot_product_attention"),
    ],
)
def test_a_function_that_is_replaced_after_a_capture(check, monkeypatch, owner, name):
    stock, patched = stock_and_patched()
    check(patched, stock, batch())
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    check(patched, stock, batch(), takes_own_loop=False)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama, "create_causal_mask"),
        (modeling_llama.LlamaModel, "forward"),
        (modeling_llama.LlamaForCausalLM, "forward"),
        (modeling_llama.LlamaForCausalLM, "prepare_inputs_for_generation"),
        (transformers.GenerationMixin, "_sample"),
        (transformers.cache_utils.DynamicLayer, "update"),
    ],
)
def test_a_wrapped_function_is_reported(steps, monkeypatch, owner, name):
    _, patched = stock_and_patched()
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert loop_of(patched).startswith("transformers' own loop, because")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"hidden_act": "relu"}, "its mlp is not patched"),
        ({"head_dim": 260}, "wider than 256"),
        ({"is_causal": False}, "not causal"),
        ({"attention_dropout": 0.5}, "dropout"),
    ],
)
def test_configurations(steps, overrides, reason):
    assert reason in loop_of(build(**overrides).train())


def test_other_dtypes_and_devices(steps):
    assert "float32" in loop_of(build().double())
    model = build()
    model.model.layers[1].to("meta")
    assert "not all on cpu" in loop_of(model)


def test_a_module_that_counts_its_calls(check):
    class Counting(torch.nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    stock, patched = stock_and_patched()
    for model in (stock, patched):
        wrap(model, "lm_head", Counting)
    with pytest.warns(UserWarning, match="changes its own attributes"):
        check(patched, stock, batch())
    check(patched, stock, batch(), takes_own_loop=False)
    assert "changes its own attributes" in loop_of(patched)
