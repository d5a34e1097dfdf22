"""Which class of each model family gets which replacement."""

from singe_ops._transformers.attention import (
    Attention,
    GemmaAttention,
    MistralAttention,
    Qwen2Attention,
    Qwen3Attention,
)
from singe_ops._transformers.causal_lm import CausalLM, GemmaCausalLM, MistralCausalLM, QwenCausalLM
from singe_ops._transformers.decoder_layer import DecoderLayer, GemmaDecoderLayer
from singe_ops._transformers.mlp import GatedMLP
from singe_ops._transformers.norm import GemmaNorm, Norm
from singe_ops._transformers.replacement import Patched
from singe_ops._transformers.rotary import GemmaRotaryEmbedding, RotaryEmbedding

_LLAMA: dict[str, type[Patched]] = {
    "Attention": Attention,
    "DecoderLayer": DecoderLayer,
    "ForCausalLM": CausalLM,
    "MLP": GatedMLP,
    "RMSNorm": Norm,
    "RotaryEmbedding": RotaryEmbedding,
}

_FAMILIES: dict[str, dict[str, type[Patched]]] = {
    "Llama": _LLAMA,
    "Mistral": {**_LLAMA, "Attention": MistralAttention, "ForCausalLM": MistralCausalLM},
    "Qwen2": {**_LLAMA, "Attention": Qwen2Attention, "ForCausalLM": QwenCausalLM},
    "Qwen3": {**_LLAMA, "Attention": Qwen3Attention, "ForCausalLM": QwenCausalLM},
    "Gemma3": {
        **_LLAMA,
        "Attention": GemmaAttention,
        "DecoderLayer": GemmaDecoderLayer,
        "ForCausalLM": GemmaCausalLM,
        "RMSNorm": GemmaNorm,
        "RotaryEmbedding": GemmaRotaryEmbedding,
    },
}

# By module and class name, so that no family is imported before a model uses it.
REPLACEMENTS = {
    (f"transformers.models.{family.lower()}.modeling_{family.lower()}", family + part): mixin
    for family, parts in _FAMILIES.items()
    for part, mixin in parts.items()
}
