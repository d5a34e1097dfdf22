"""Tiny random models of each family, and ways to compare a patched one with the stock one."""

import copy
import functools
import inspect
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import singe_ops

LAYERS, HEADS, KV_HEADS, HEAD_DIM, WINDOW = 2, 4, 2, 8, 5

_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_PARTIAL = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SCALES = {"embedding": 3.0, "residual": 0.6, "attention": 0.5}
FAMILIES = {
    "llama": (transformers.LlamaConfig, {}),
    "mistral": (transformers.MistralConfig, {"sliding_window": WINDOW}),
    "qwen2": (transformers.Qwen2Config, {"use_sliding_window": True, **_MIXED}),
    "qwen3": (transformers.Qwen3Config, {"use_sliding_window": True, **_MIXED}),
    "gemma3": (transformers.Gemma3TextConfig, {"query_pre_attn_scalar": 6, **_MIXED}),
    "ministral": (transformers.MinistralConfig, _MIXED),
    "gemma": (transformers.GemmaConfig, {}),
    "gemma2": (
        transformers.Gemma2Config,
        {"query_pre_attn_scalar": 6, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}
        | _MIXED,
    ),
    "phi3": (transformers.Phi3Config, {"sliding_window": WINDOW, "rope_parameters": _PARTIAL}),
    "olmo2": (transformers.Olmo2Config, {}),
    "olmo3": (transformers.Olmo3Config, _MIXED),
    "granite": (
        transformers.GraniteConfig,
        {"logits_scaling": 2.0} | {f"{name}_multiplier": each for name, each in _SCALES.items()},
    ),
    "smollm3": (transformers.SmolLM3Config, {"no_rope_layers": [1, 0], **_MIXED}),
    "glm": (transformers.GlmConfig, {}),
    "glm4": (transformers.Glm4Config, {"rope_parameters": _PARTIAL}),
    "mixtral": (transformers.MixtralConfig, {"sliding_window": WINDOW, **_EXPERTS}),
    "qwen2_moe": (
        transformers.Qwen2MoeConfig,
        {"shared_expert_intermediate_size": 40, **_QWEN_EXPERTS},
    ),
    "qwen3_moe": (transformers.Qwen3MoeConfig, {"norm_topk_prob": True, **_QWEN_EXPERTS}),
    "gpt_oss": (transformers.GptOssConfig, _MIXED | _EXPERTS),
}

# The first five stand for the rest in tests of what all families share.
each_family = pytest.mark.parametrize("family", list(FAMILIES)[:5])
each_attention = pytest.mark.parametrize("attention", ["sdpa", "eager"])

_PARAMETERS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"


def config_of(family="llama", **overrides):
    kind, particular = FAMILIES[family]
    common = {
        "vocab_size": 50,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        # Large weights make attention sharp, so that a wrong mask or rotation shows.
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    return kind(**copy.deepcopy(common | particular | overrides))


def build(family="llama", attention="sdpa", device="cpu", **overrides):
    config = config_of(family, **overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return with_random_constants(model).to(device).eval()


def with_random_constants(model):
    """Norms and biases start as constants, which hide mix-ups."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or name.endswith("bias"):
            parameter.data += torch.randn_like(parameter) / 4
    return model


def patched_copy(stock):
    model = copy.deepcopy(stock)
    assert singe_ops.patch(model).left == {}
    return model


def stock_and_patched(*args, **kwargs):
    stock = build(*args, **kwargs)
    return stock, patched_copy(stock)


def doubled(function):
    """A wrapper that passes for what it wraps, and computes something else."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] * 2, *result[1:]) if isinstance(result, tuple) else result * 2

    return wrapper


def batch(device="cpu", padded=True, length=9):
    """Three sequences, longer than the window, of which two may be padded on the left."""
    tokens = torch.randint(2, 50, (3, length), device=device)
    if not padded:
        return {"input_ids": tokens}
    mask = torch.arange(length, device=device) >= torch.tensor([[0], [2], [4]], device=device)
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def logits_and_gradients(model, inputs, **options):
    """Both count real tokens alone."""
    logits = model(**inputs, **options).logits
    if "attention_mask" in inputs:
        logits = logits[inputs["attention_mask"].bool()]
    model.zero_grad()
    logits.float().sin().sum().div(len(logits)).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return logits.detach(), gradients


def assert_same_training_step(patched, stock, inputs, **options):
    assert_close(
        logits_and_gradients(patched, inputs, **options),
        logits_and_gradients(stock, inputs, **options),
    )


def assert_same_generation(patched, stock, inputs, **options):
    options = {"max_new_tokens": 7, "do_sample": False, **options}
    actual, expected = (
        model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
        for model in (patched, stock)
    )
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)


class Dispatched(TorchDispatchMode):
    """Counts the ops that run, by names such as `singe::rms_norm`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op._schema.name] += 1
        return op(*args, **kwargs or {})


def ops_of(model, *args, **kwargs):
    with torch.no_grad(), Dispatched() as dispatched:
        model(*args, **kwargs)
    return dispatched.counts


def singe_ops_of(model, *args, **kwargs):
    counts = ops_of(model, *args, **kwargs)
    return {name[7:]: count for name, count in counts.items() if name.startswith("singe::")}
