"""The patch's loop returns what transformers' loop returns."""

import copy

import pytest
import torch
import transformers

from tests.transformers_integration.generation.support import (
    DETAILS,
    LowRank,
    assert_same_cache,
    on_devices,
    outcome,
    wrap,
)
from tests.transformers_integration.models import (
    CACHE,
    batch,
    build,
    each_family,
    patched_copy,
    stock_and_patched,
)

pytestmark = on_devices

SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
END_TOKENS = list(range(2, 50, 4))  # So many that rows end early, and at different steps.


@each_family
@pytest.mark.parametrize("length", [3, 9], ids=["within the window", "past the window"])
def test_each_family(device, check, family, length):
    stock, patched = stock_and_patched(family, device=device)
    check(patched, stock, batch(device, padded=length > 4, length=length))
    check(patched, stock, {"input_ids": batch(device, False, length)["input_ids"][:1]})


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"attention": "eager", "attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_act": "gelu", "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None}),
        ("gemma3", {"final_logit_softcapping": 2.0}),
    ],
    ids=str,
)
def test_other_configurations(device, check, family, overrides):
    stock, patched = stock_and_patched(family, device=device, **overrides)
    check(patched, stock, batch(device))


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 2},
        {"max_new_tokens": 40, "eos_token_id": END_TOKENS},
        {"max_new_tokens": 40, "eos_token_id": END_TOKENS, "min_new_tokens": 5},
        {"max_new_tokens": 40, "eos_token_id": END_TOKENS, "min_length": 12, **SAMPLED},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"repetition_penalty": 1.5, **SAMPLED},
        {"num_return_sequences": 2, **SAMPLED},
        {"typical_p": 0.8, **SAMPLED},
        {"do_sample": True, "top_k": None},
        {"do_sample": True, "top_p": 0.0},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_options(device, check, options):
    stock, patched = stock_and_patched(device=device)
    inputs = batch(device)
    check(patched, stock, inputs, details={}, **options)
    check(patched, stock, inputs, **options, output_scores=True)


def test_the_text_ends_early_and_at_once(device, check, steps):
    stock, patched = stock_and_patched("gemma3", device=device)
    options = {"max_new_tokens": 100, "do_sample": True}
    result = check(patched, stock, batch(device), **options, eos_token_id=END_TOKENS)
    assert len(steps) == len(result.logits) < 100
    assert len(check(patched, stock, batch(device), eos_token_id=list(range(50))).logits) == 1


@pytest.mark.parametrize("pad", [-1, 1000])
def test_a_last_pad_token_need_not_be_in_the_vocabulary(device, check, pad):
    stock, patched = stock_and_patched(device=device)
    inputs = batch(device)

    def ends_rows_in_turn(input_ids, scores):
        lengths = torch.tensor([11, 12, 12], device=device)
        scores[:, 1] = torch.where(lengths == input_ids.shape[1], torch.inf, -torch.inf)
        return scores

    options = {"logits_processor": [ends_rows_in_turn], "eos_token_id": 1, "pad_token_id": pad}
    assert check(patched, stock, inputs, **options).sequences[:, -1].tolist() == [pad, 1, 1]


def test_embeddings_and_positions_as_inputs(device, check):
    stock, patched = stock_and_patched(device=device)
    inputs = batch(device)
    positions = torch.arange(9, device=device)[None] * 2
    check(patched, stock, inputs | {"position_ids": positions})
    inputs["inputs_embeds"] = stock.model.embed_tokens(inputs.pop("input_ids")).detach()
    check(patched, stock, inputs, repetition_penalty=1.5)


def test_a_mask_with_holes_and_right_padding(device, check):
    stock, patched = stock_and_patched("qwen2", device=device)
    inputs = batch(device)
    inputs["attention_mask"][0, 6] = inputs["attention_mask"][1, -1] = 0
    check(patched, stock, inputs)


def test_streamers_processors_and_criteria_see_what_they_saw(device, steps):
    class Streamer:
        def put(self, tokens):
            seen.append(("put", tokens.device.type, tokens.tolist()))

        def end(self):
            seen.append("end")

    def processor(input_ids, scores):
        seen.append(("process", input_ids.tolist()))
        return scores.neg_()

    def criterion(input_ids, scores):
        seen.append(("stop", input_ids.tolist(), len(scores)))
        return torch.arange(11, 14, device=device) == input_ids.shape[1]

    records, inputs = [], batch(device)
    options = {"logits_processor": [processor], "stopping_criteria": [criterion], **DETAILS}
    for model in stock_and_patched(device=device):
        records.append(seen := [])
        outcome(model, inputs, **options, streamer=Streamer(), output_scores=True, eos_token_id=1)
    assert steps
    assert records[1] == records[0]


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("has_config", [False, True])
def test_a_conversation_in_one_cache(device, steps, family, has_config):
    results, start = [], batch(device)
    for model in stock_and_patched(family, device=device):
        cache = transformers.DynamicCache(config=model.config if has_config else None)
        text, mask = start["input_ids"], start["attention_mask"]
        for _ in range(3):
            inputs = {"input_ids": text, "attention_mask": mask, CACHE: cache}
            text, _ = outcome(model, inputs, max_new_tokens=4)
            text = torch.cat([text, text[:, -2:]], dim=1)
            mask = torch.nn.functional.pad(mask, (0, 6), value=1)
        results.append((text, cache))
    assert len(steps) == 9
    assert torch.equal(results[1][0], results[0][0])
    assert_same_cache(results[1][1], results[0][1])


@pytest.mark.parametrize(
    "names",
    [
        ["model.layers.0.self_attn.k_proj", "model.layers.0.mlp.up_proj"],
        ["model.layers.1.self_attn.o_proj", "model.layers.1.mlp.down_proj", "lm_head"],
    ],
)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_projections_that_are_not_plain(device, check, family, names):
    stock, patched = stock_and_patched(family, device=device)
    for name in names:
        wrap(stock, name, LowRank)
        wrap(patched, name, LowRank)
    check(patched, stock, batch(device))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 11,
        },
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
            "original_max_position_embeddings": 12,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_across_the_trained_length(device, check, rope):
    stock, patched = stock_and_patched(
        device=device, rope_parameters=dict(rope), max_position_embeddings=12
    )
    check(patched, stock, batch(device), max_new_tokens=12)
    # Dynamic scaling remembers the longest call, so a step too many would show in the next one.
    ending = {"eos_token_id": END_TOKENS, "max_new_tokens": 30}
    for length in (24, 14, 5):
        check(patched, stock, batch(device, length=length), **ending)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_halves_with_left_padding_are_as_accurate_as_stock(device, steps, family, dtype):
    def logits_of(model):
        # Forced tokens keep the three models on one text.
        forced = {"prefix_allowed_tokens_fn": lambda _, text: [len(text)], "max_new_tokens": 24}
        return torch.stack(outcome(model, inputs, **DETAILS, **forced)[0].logits)

    inputs = batch(device)
    stock = build(family, device=device).to(dtype)
    exact = logits_of(copy.deepcopy(stock).float())
    actual = logits_of(patched_copy(stock))
    assert steps
    assert actual.isfinite().all()
    assert (actual - exact).norm() <= (logits_of(stock) - exact).norm()


@pytest.mark.parametrize("value", [-torch.inf, torch.nan])
@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_a_row_of_logits_with_nothing_to_pick(device, steps, value, options):
    def spoil(input_ids, scores):
        scores[1] = value
        return scores

    _, patched = stock_and_patched(device=device)
    tokens, _ = outcome(patched, batch(device), logits_processor=[spoil], **options)
    assert steps
    assert ((tokens >= 0) & (tokens < 50)).all()
