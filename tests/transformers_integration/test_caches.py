"""Decoding with each kind of cache and mask."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from singe_ops._transformers import sdpa
from tests.support.backends import on
from tests.transformers_integration.models import (
    CACHE,
    HEADS,
    LAYERS,
    WINDOW,
    assert_close,
    assert_same_generation,
    batch,
    build,
    each_attention,
    ops_of,
    stock_and_patched,
)

with_and_without_window = pytest.mark.parametrize("family", ["llama", "gemma3"])


@torch.no_grad()
def step(model, cache, tokens, **options):
    return model(tokens, **{CACHE: cache}, **options).logits


def prefilled(model, tokens):
    cache = DynamicCache(config=model.config)
    step(model, cache, tokens)
    return cache


def tokens_of(length):
    return batch(padded=False, length=length)["input_ids"]


def layout_of(tensor):
    return tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()


@on("portable", "cuda")
@with_and_without_window
@each_attention
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["beams", "static"],
)
def test_generation_modes(device, family, attention, options):
    stock, patched = stock_and_patched(family, attention, device)
    assert_same_generation(patched, stock, batch(device), **options)
    assert_same_generation(patched, stock, batch(device, padded=False), **options)


@with_and_without_window
def test_speculative_decoding_crops_the_cache(family):
    stock, patched = stock_and_patched(family)
    inputs = {"input_ids": torch.tensor([[3, 4, 5, 3, 4, 6, 3, 4]])}
    assert_same_generation(patched, stock, inputs, assistant_model=build())


@with_and_without_window
def test_decoding_far_past_the_window(family):
    stock, patched = stock_and_patched(family)
    assert_same_generation(patched, stock, batch(length=WINDOW), max_new_tokens=20)


@with_and_without_window
@each_attention
def test_a_prompt_in_chunks_and_across_models(family, attention):
    stock, patched = stock_and_patched(family, attention)
    tokens = tokens_of(14)
    cache = DynamicCache()  # It makes its layers on demand, and none of them slides.
    models = [patched, patched, stock, patched, patched]
    chunks = tokens.split([3, 6, 1, 1, 3], dim=1)
    logits = [step(model, cache, chunk) for model, chunk in zip(models, chunks, strict=True)]
    assert_close(torch.cat(logits, 1), stock(tokens).logits)


@with_and_without_window
def test_the_cache_holds_what_stock_would(family):
    held = []
    tokens = tokens_of(12)
    for model in stock_and_patched(family):
        cache = prefilled(model, tokens[:, :3])
        for chunk in tokens[:, 3:].split([1, 6, 1, 1], dim=1):
            step(model, cache, chunk)
        held.append(cache.layers)
    for expected, actual in zip(*held, strict=True):
        assert type(actual) is type(expected)
        assert vars(actual).keys() == vars(expected).keys()
        assert actual.get_seq_length() == expected.get_seq_length()
        assert_close((actual.keys, actual.values), (expected.keys, expected.values))
        assert layout_of(actual.keys) == layout_of(expected.keys)
        assert layout_of(actual.values) == layout_of(expected.values)


@on("portable", "cuda")
@each_attention
def test_cached_tensors_are_dense_and_outlast_later_calls(device, attention):
    _, patched = stock_and_patched("llama", attention, device)
    cache = DynamicCache(config=patched.config)
    seen = []
    for chunk in tokens_of(9).to(device).split([5, 1, 2, 1], dim=1):
        step(patched, cache, chunk)
        seen += [(x, x.clone()) for layer in cache.layers for x in (layer.keys, layer.values)]
        cache.crop(-1)
    for tensor, original in seen:
        assert tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert torch.equal(tensor, original)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_a_cache_go_their_own_ways(duplicate):
    stock, patched = stock_and_patched()
    prompt, first, second, last = tokens_of(9).split([6, 1, 1, 1], dim=1)
    cache = prefilled(patched, prompt)
    branches = [(cache, first), (duplicate(cache), second)]
    for branch, token in branches:
        step(patched, branch, token)
    for branch, token in branches:
        expected = stock(torch.cat([prompt, token, last], 1)).logits[:, -1:]
        assert_close(step(patched, branch, last), expected)


@each_attention
def test_gradients_flow_through_the_cache(attention):
    gradients = []
    tokens = tokens_of(7)
    for model in stock_and_patched("llama", attention):
        cache = DynamicCache(config=model.config)
        for chunk in tokens.split([5, 1, 1], dim=1):
            logits = model(chunk, **{CACHE: cache}).logits
        gradients.append(torch.autograd.grad(logits.mean(), list(model.parameters())))
    assert_close(*gradients)


@with_and_without_window
@each_attention
def test_a_padded_decode_step_repeats_no_keys(family, attention):
    _, patched = stock_and_patched(family, attention)
    inputs = batch(length=8)
    cache = prefilled(patched, inputs["input_ids"][:, :-1])
    last = inputs["input_ids"][:, -1:]
    counts = ops_of(patched, last, attention_mask=inputs["attention_mask"], **{CACHE: cache})
    assert counts["singe::swiglu"] + counts["singe::geglu"] == LAYERS
    assert not {"singe::repeat_kv", "singe::copy_"} & counts.keys()


@pytest.mark.parametrize(
    ("length", "needs_gradients"), [(1, False), (16, False), (17, False), (1, True)]
)
def test_only_short_queries_without_gradients_take_decode_attention(length, needs_gradients):
    _, patched = stock_and_patched()
    spy = mock.patch.object(sdpa, "decode_attention", wraps=sdpa.decode_attention)
    with spy as decode_attention, torch.set_grad_enabled(needs_gradients):
        patched(tokens_of(length))
    assert decode_attention.call_count == (0 if needs_gradients or length > 16 else LAYERS)


@on("portable", "cuda")
def test_a_short_query_with_a_mask_that_is_not_causal(device):
    tokens = tokens_of(4).to(device)
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=device)
    models = stock_and_patched(device=device)
    expected, actual = (step(model, None, tokens, attention_mask=mask) for model in models)
    assert_close(actual, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_prefill_keeps_clear_of_cudnn(padded, mode):
    stock, patched = (m.bfloat16() for m in stock_and_patched(device="cuda", head_dim=64))
    inputs = batch("cuda", padded, length=37)
    assert not [name for name in ops_of(patched, **inputs) if "cudnn" in name]
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with mode():
        actual, expected = (model(**inputs).logits[:, 4:].float() for model in (patched, stock))
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_updated_in_place_between_steps(mode):
    results = []
    tokens = tokens_of(6)
    for model in stock_and_patched():
        with mode():
            mask = torch.ones(3, 1, 1, 6, dtype=torch.bool)
            caches = [prefilled(model, tokens[:, :5]) for _ in range(2)]
            step(model, caches[0], tokens[:, 5:], attention_mask=mask)
            mask[..., :3] = False
            results.append(step(model, caches[1], tokens[:, 5:], attention_mask=mask))
    assert_close(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_updated_in_place_between_layers(mode):
    def hide_the_start(module, args, kwargs):
        kwargs["attention_mask"][..., :3] = False

    results = []
    tokens = tokens_of(6)
    for model in stock_and_patched():
        with mode():
            cache = prefilled(model, tokens[:, :5])
            model.model.layers[1].register_forward_pre_hook(hide_the_start, with_kwargs=True)
            mask = torch.ones(3, 1, 1, 6, dtype=torch.bool)
            results.append(step(model, cache, tokens[:, 5:], attention_mask=mask))
    assert_close(*results)


@each_attention
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_for_each_head(attention, length, dtype):
    tokens = tokens_of(5 + length)
    mask = torch.rand(3, HEADS, length, 5 + length)
    mask[..., 0] = 1
    mask = mask > 0.5 if dtype == torch.bool else mask.log()
    expected, actual = (
        step(model, prefilled(model, tokens[:, :5]), tokens[:, 5:], attention_mask=mask)
        for model in stock_and_patched("llama", attention)
    )
    assert_close(actual, expected)


def test_a_cache_of_another_class_does_its_own_update():
    class Counting(DynamicCache):
        updates = 0

        def update(self, *args, **kwargs):
            self.updates += 1
            return super().update(*args, **kwargs)

    _, patched = stock_and_patched()
    cache = Counting(config=patched.config)
    step(patched, cache, tokens_of(3))
    assert cache.updates == LAYERS
