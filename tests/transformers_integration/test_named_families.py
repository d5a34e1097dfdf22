"""Each family with whole support trains, prefills and decodes from the graph loop as stock does."""

import contextlib
import copy

import pytest
import torch
import transformers

import singe_ops
from tests.support.backends import on
from tests.transformers_integration.generation.support import (
    DETAILS,
    LowRank,
    on_devices,
    outcome,
    wrap,
)
from tests.transformers_integration.models import (
    CACHE,
    FAMILIES,
    assert_close,
    assert_same_training_step,
    batch,
    build,
    each_attention,
    patched_copy,
    singe_ops_of,
    stock_and_patched,
)

# Tests of the first five are in every other file.
each_other_family = pytest.mark.parametrize("family", list(FAMILIES)[5:])


def attention_for(family):
    """Releases differ on whether sdpa refuses a soft cap or ignores it. None takes sinks."""
    return "eager" if family in ("gemma2", "gpt_oss") else "sdpa"


@on_devices
@each_other_family
def test_logits_and_gradients(device, family):
    for attention in {"eager", attention_for(family)}:
        stock, patched = stock_and_patched(family, attention, device)
        assert_same_training_step(patched.train(), stock.train(), batch(device))
        assert {"rope", "_rope_like"} & singe_ops_of(patched, **batch(device)).keys()


@on_devices
@each_other_family
def test_generation(device, check, family):
    stock, patched = stock_and_patched(family, attention_for(family), device)
    check(patched, stock, batch(device))
    check(patched, stock, {"input_ids": batch(device, False, 3)["input_ids"][:1]}, do_sample=True)


@on("cuda")
@each_other_family
def test_bfloat16_generation_is_about_as_accurate_as_stock(device, steps, family):
    def logits_of(model):
        forced = {"prefix_allowed_tokens_fn": lambda _, text: [len(text)], "max_new_tokens": 24}
        return torch.stack(outcome(model, inputs, **DETAILS, **forced)[0].logits)

    def error_of(model):  # A median, since rounding may send a token to another expert.
        return (logits_of(model) - exact).norm(dim=-1).median()

    inputs, stock = batch(device), build(family, attention_for(family), device).bfloat16()
    exact = logits_of(copy.deepcopy(stock).float())
    assert error_of(patched_copy(stock)) <= 1.2 * error_of(stock)
    assert steps


@each_other_family
@pytest.mark.parametrize("autocast", [False, True])
def test_every_module_returns_the_stock_dtypes(family, autocast):
    def dtypes_of(model):
        seen = []
        for module in model.modules():
            module.register_forward_hook(lambda _, args, result: seen.append(dtype_of(result)))
        with torch.autocast("cpu", torch.bfloat16, autocast), torch.no_grad():
            cache = model(**inputs)[CACHE]
        return seen, cache.layers[0].keys.dtype

    def dtype_of(result):
        return (result if isinstance(result, torch.Tensor) else result[0]).dtype

    inputs, stock = batch(), build(family, attention_for(family))
    stock = stock if autocast else stock.bfloat16()
    actual, expected = dtypes_of(patched_copy(stock)), dtypes_of(stock)
    assert (sorted(map(str, actual[0])), actual[1]) == (sorted(map(str, expected[0])), expected[1])


@each_other_family
def test_another_attention_function_gets_the_stock_arguments(family, monkeypatch):
    def recording(module, q, k, v, mask, **options):
        calls.append((q, k, v, {name: repr(value) for name, value in options.items()}))
        return q.transpose(1, 2), None

    calls, inputs = [], batch(padded=False)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "recording", recording)
    for model in stock_and_patched(family, "eager"):
        model.config._attn_implementation = "recording"
        model(**inputs, use_cache=False)
    for expected, actual in zip(calls[:2], calls[2:], strict=True):
        assert_close(actual[:3], expected[:3])
        assert actual[3] == expected[3]


def test_a_soft_cap_under_sdpa_is_ignored_or_refused_as_in_stock(check):
    stock, patched = stock_and_patched("gemma2", "eager")
    outcomes = []
    for model in (stock, patched):
        model.config._attn_implementation = "sdpa"
        with contextlib.suppress(ValueError):
            outcomes.append(model(**batch()))
    assert len(outcomes) != 1
    if outcomes:
        check(patched, stock, batch())


@on_devices
@each_attention
def test_packed_projections_with_adapters(device, check, attention):
    stock, patched = stock_and_patched("phi3", attention, device)
    for name in ("model.layers.0.self_attn.qkv_proj", "model.layers.1.mlp.gate_up_proj"):
        wrap(stock, name, LowRank)
        wrap(patched, name, LowRank)
    check(patched, stock, batch(device))


@on_devices
@pytest.mark.parametrize(
    ("length", "new_tokens", "is_fast"),
    [(9, 4, True), (9, 5, False), (12, 4, False), (13, 6, True)],
)
def test_phi3_around_its_trained_length(device, check, length, new_tokens, is_fast):
    """Its own code drops the cache when the text passes that length."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    lengths = {"original_max_position_embeddings": 12, "max_position_embeddings": 24}
    options = {"rope_parameters": rope, "sliding_window": None, **lengths}
    stock, patched = stock_and_patched("phi3", device=device, **options)
    inputs = batch(device, padded=False, length=length)
    check(patched, stock, inputs, takes_own_loop=is_fast, max_new_tokens=new_tokens)


def test_residual_dropout_keeps_its_loop(steps):
    report = singe_ops.patch(build("phi3", resid_pdrop=0.5).train())
    assert "dropout in training mode" in report.generate[""]
