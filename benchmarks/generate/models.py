"""Models of well-known shapes, with random weights."""

import copy
import functools
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

import singe_ops

LLAMA_1B, LLAMA_8B, QWEN3, QWEN3_MOE = "llama1b", "llama8b", "qwen3", "qwen3moe"

_SIZE_NAMES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
_TINY_SIZES = (1, 64, 128, 4, 2, 16, 256)


class _Model(NamedTuple):
    model_type: str
    sizes: tuple[int, ...] = (16, 2048, 8192, 32, 8, 64, 128_256)
    is_tied: bool = True
    experts: tuple[int, int] | None = None
    """How many a token takes, and how many there are. The MLP's size is that of one."""
    wrapper: str | None = None
    """The type of a multimodal model around it. Prompts hold no image."""


_MOE_1B = (16, 2048, 1024, 32, 8, 64, 128_256)
_GEMMA3_1B = (26, 1152, 6912, 4, 1, 256, 262_144)
_QWEN2_1B = (28, 1536, 8960, 12, 2, 128, 151_936)

# One of about 1B for each other family. Without a published one, it has the shape of Llama's.
FAMILIES = {
    **{
        name: _Model(name)
        for name in (
            "mistral",
            "ministral",
            "gemma",
            "gemma2",
            "phi3",
            "granite",
            "smollm3",
            "glm4",
        )
    },
    "qwen2": _Model("qwen2", _QWEN2_1B),
    "gemma3": _Model("gemma3_text", _GEMMA3_1B),
    **{
        name: _Model(name, (16, 2048, 8192, 16, 16, 128, 100_352), False)
        for name in ("olmo2", "olmo3")
    },
    **{name: _Model(name, _MOE_1B, experts=(2, 8)) for name in ("mixtral", "qwen2_moe", "gpt_oss")},
    "llava": _Model("llama", wrapper="llava"),
    "gemma3_vision": _Model("gemma3_text", _GEMMA3_1B, wrapper="gemma3"),
    "qwen2_5_vl": _Model("qwen2_5_vl_text", _QWEN2_1B, wrapper="qwen2_5_vl"),
}
_MODELS = {
    LLAMA_1B: _Model("llama"),
    LLAMA_8B: _Model("llama", (32, 4096, 14336, 32, 8, 128, 128_256), False),
    QWEN3: _Model("qwen3", (28, 1024, 3072, 16, 8, 128, 151_936)),
    QWEN3_MOE: _Model("qwen3_moe", (12, 2048, 768, 32, 4, 128, 151_936), False, (8, 128)),
    **FAMILIES,
}


@functools.lru_cache(maxsize=1)
def stock_and_patched(name: str, device: str) -> tuple[Any, Any]:
    """They share their weights. On a CPU they are tiny."""
    model = _MODELS[name]
    config = _config(model if device == "cuda" else model._replace(sizes=_TINY_SIZES))
    auto: Any = AutoModelForImageTextToText if model.wrapper else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        stock = auto.from_config(config, dtype=torch.bfloat16).eval()
    patched = sharing_weights(stock)
    singe_ops.patch(patched)
    return stock, patched


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def without_cudnn() -> AbstractContextManager[object]:
    """The peers' best case in inference, where cuDNN plans anew for each length."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others)


def bytes_of_a_step(model: Any, batch: int, length: int) -> int:
    """The weights that one token uses, and the cache. The embedding counts only as a tied head."""
    config = model.config.get_text_config()
    total = model.lm_head.weight.nbytes
    for layer in model.get_decoder().layers:
        for name, weight in layer.named_parameters():
            share = config.num_experts_per_tok / len(weight) if ".experts." in name else 1
            total += weight.nbytes * share
        attention = layer.self_attn
        window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        token = 2 * config.num_key_value_heads * attention.head_dim * model.dtype.itemsize
        total += batch * min(length, window or length) * token
    return int(total)


def _config(model: _Model) -> Any:
    settings: dict[str, Any] = dict(zip(_SIZE_NAMES, model.sizes, strict=True))
    settings |= {"tie_word_embeddings": model.is_tied, "max_position_embeddings": 131_072}
    settings |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    if model.experts:
        settings["num_experts_per_tok"], count = model.experts
        settings["num_experts" if "qwen" in model.model_type else "num_local_experts"] = count
        for name in ("moe_intermediate_size", "shared_expert_intermediate_size"):
            settings[name] = settings["intermediate_size"]
    if model.model_type == "granite":  # Its default of 1 makes random attention chaotic.
        settings["attention_multiplier"] = 1 / settings["head_dim"]
    if model.wrapper == "qwen2_5_vl":
        sections = [settings["head_dim"] * sixteenths // 16 for sixteenths in (2, 3, 3)]
        settings["rope_parameters"] = {"rope_type": "default", "mrope_section": sections}
    config = CONFIG_MAPPING[model.model_type](**settings)
    if model.wrapper is None:
        return config
    vision = {"num_hidden_layers": 1, "depth": 1, "hidden_size": 96, "intermediate_size": 96}
    wrapper: Any = CONFIG_MAPPING[model.wrapper]
    return wrapper(
        text_config=config.to_dict(), vision_config=vision, tie_word_embeddings=model.is_tied
    )
