"""Models of well-known shapes, with random weights."""

import copy
import functools
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

import singe_ops

LLAMA_1B, LLAMA_8B, QWEN3 = "llama1b", "llama8b", "qwen3"

_SIZE_NAMES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
# The config's class, its sizes, and whether the head is tied to the embedding.
_MODELS: dict[str, tuple[Any, tuple[int, ...], bool]] = {
    LLAMA_1B: (LlamaConfig, (16, 2048, 8192, 32, 8, 64, 128_256), True),
    LLAMA_8B: (LlamaConfig, (32, 4096, 14336, 32, 8, 128, 128_256), False),
    QWEN3: (Qwen3Config, (28, 1024, 3072, 16, 8, 128, 151_936), True),
}
_TINY_SIZES = (1, 64, 128, 4, 2, 16, 256)


@functools.lru_cache(maxsize=1)
def stock_and_patched(name: str, device: str) -> tuple[Any, Any]:
    """They share their weights. On a CPU they are tiny."""
    kind, sizes, is_tied = _MODELS[name]
    config = kind(
        **dict(zip(_SIZE_NAMES, sizes if device == "cuda" else _TINY_SIZES, strict=True)),
        tie_word_embeddings=is_tied,
        max_position_embeddings=131_072,
        pad_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    with torch.device(device):
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    singe_ops.patch(patched)
    return stock, patched


def bytes_of_a_step(model: Any, cached_tokens: int) -> int:
    """The weights that a token uses, and the cache. The embedding counts only as a tied head."""
    config = model.config
    weights = [*model.model.layers.parameters(), model.lm_head.weight]
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(sum(each.nbytes for each in weights) + cached_tokens * token * model.dtype.itemsize)
