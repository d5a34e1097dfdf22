"""Each family computes what it did before the patch, and does so with the kernels."""

import pytest
import torch
import transformers

import singe_ops
from tests.support.backends import on, on_kernels
from tests.transformers_integration.models import (
    LAYERS,
    assert_same_generation,
    assert_same_training_step,
    batch,
    each_attention,
    each_family,
    logits_and_gradients,
    singe_ops_of,
    stock_and_patched,
)

on_devices = on("portable", "cuda")


@on_devices
@each_family
@each_attention
@pytest.mark.parametrize("padded", [False, True])
def test_logits_and_gradients(device, family, attention, padded):
    stock, patched = stock_and_patched(family, attention, device)
    assert_same_training_step(patched.train(), stock.train(), batch(device, padded))


@on_devices
@each_family
@each_attention
@pytest.mark.parametrize("padded", [False, True])
def test_greedy_generation(device, family, attention, padded):
    stock, patched = stock_and_patched(family, attention, device)
    assert_same_generation(patched, stock, batch(device, padded))


@on("emulator")
@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("gemma3", "eager")])
def test_the_emulated_kernels(device, family, attention):
    stock, patched = stock_and_patched(family, attention, device)
    assert_same_training_step(patched, stock, batch(device), use_cache=False)
    assert_same_generation(patched, stock, batch(device), max_new_tokens=3)


@on_kernels
@each_attention
def test_bfloat16_is_as_accurate_as_stock(device, attention):
    """Padding fills whole rows of the eager mask with the lowest bfloat16."""
    stock, patched = stock_and_patched("llama", attention, device)
    inputs = batch(device)

    @torch.no_grad()
    def logits_of(model):
        return model(**inputs).logits[inputs["attention_mask"].bool()].float()

    exact = logits_of(stock)
    error, stock_error = ((logits_of(m.bfloat16()) - exact).norm() for m in (patched, stock))
    assert error < 1.5 * stock_error


@on_devices
@each_attention
def test_padded_decoding_in_bfloat16(device, attention):
    """Half types take other sdpa kernels than float32 does."""
    stock, patched = (model.bfloat16() for model in stock_and_patched("llama", attention, device))
    inputs = batch(device)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    options["prefix_allowed_tokens_fn"] = lambda *_: [7]
    actual, expected = (
        torch.stack(model.generate(**inputs, **options).logits).float()
        for model in (patched, stock)
    )
    assert (actual - expected).norm() < 0.1 * expected.norm()


@on_devices
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
@each_attention
def test_autocast(device, family, attention):
    stock, patched = stock_and_patched(family, attention, device)
    inputs = batch(device)

    def results(model, enabled):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            logits, gradients = logits_and_gradients(model, inputs)
        return logits, torch.cat([gradient.flatten() for gradient in gradients.values()])

    runs = results(patched, True), results(stock, True), results(stock, False)
    for actual, expected, exact in zip(*runs, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - exact).norm() < 2 * (expected - exact).norm()
    with torch.autocast(device.type, torch.bfloat16):
        assert patched.generate(**inputs, max_new_tokens=3).shape == (3, 12)


@each_family
@each_attention
def test_every_layer_runs_the_kernels(family, attention):
    _, patched = stock_and_patched(family, attention)
    counts = singe_ops_of(patched, **batch(length=17))  # too long for decode_attention
    norms_per_layer = {"qwen3": 3, "gemma3": 5}.get(family, 1)
    assert counts.pop("rms_norm") == norms_per_layer * LAYERS + 1
    if attention == "sdpa":
        assert counts.pop("repeat_kv") == 2 * LAYERS
    names = ["add_rms_norm", "geglu" if family == "gemma3" else "swiglu"]
    names += ["_rope_like"] if attention == "sdpa" else ["rope", "masked_softmax", "transpose"]
    assert counts == dict.fromkeys(names, LAYERS)


@pytest.mark.parametrize(
    "overrides",
    [
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1},
        {"attention_bias": True, "mlp_bias": True},
        {"hidden_act": "gelu"},
        {"hidden_act": "swish"},
        {"head_dim": 260},
        {"is_causal": False},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 6},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
    ],
    ids=str,
)
@each_attention
def test_other_configurations(attention, overrides):
    stock, patched = stock_and_patched("llama", attention, **overrides)
    assert_same_training_step(patched, stock, batch(padded=False))
    assert_same_generation(patched, stock, batch())


def test_smollm2_generates_the_same_tokens(steps):
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = ["The capital of France is", "Here is a short poem about the sea and the sky:"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)

    expected = model.to(device).generate(**inputs, max_new_tokens=24, do_sample=False)
    assert singe_ops.patch(model).left == {}
    assert torch.equal(model.generate(**inputs, max_new_tokens=24, do_sample=False), expected)
    assert steps
    assert "Paris" in tokenizer.decode(expected[0])
