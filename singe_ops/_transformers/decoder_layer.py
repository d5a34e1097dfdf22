"""Decoder layers, with the residual add after attention fused into the next norm.

The add after the MLP stays apart, since its sum is the layer's result, which hooks may see.
"""

from typing import Any, ClassVar

from torch import Tensor

from singe_ops._transformers.generation.cache import GraphCache
from singe_ops._transformers.guard import Function
from singe_ops._transformers.norm import add_and_norm
from singe_ops._transformers.replacement import Replacement


class DecoderLayer(Replacement):
    summary = "add_rms_norm"
    decoded_children: ClassVar[tuple[str, ...]] = (
        "input_layernorm",
        "self_attn",
        "post_attention_layernorm",
        "mlp",
    )

    _role: ClassVar[str] = "decoder layer"

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        return [Function(cls.stock, "forward", (cls._role,))]

    def fused_forward(self, x: Tensor, /, **options: Any) -> Any:
        children = self._modules
        attended, _ = children["self_attn"](hidden_states=children["input_layernorm"](x), **options)
        normed, x = add_and_norm(children["post_attention_layernorm"], attended, x)
        return x + children["mlp"](normed)

    def decode_step(self, x: Tensor, cache: GraphCache) -> Any:
        """`x` is `[B, hidden]`, as is the result."""
        children = self._modules
        x = children["self_attn"].decode_step(x, children["input_layernorm"], cache, residual=x)
        return children["mlp"].decode_step(x, children["post_attention_layernorm"], residual=x)


class GemmaDecoderLayer(DecoderLayer):
    """It also normalises the results of attention and of the MLP."""

    decoded_children = (*DecoderLayer.decoded_children, "pre_feedforward_layernorm")

    _role = "gemma decoder layer"

    def fused_forward(self, x: Tensor, /, **options: Any) -> Any:
        children = self._modules
        attended, _ = children["self_attn"](hidden_states=children["input_layernorm"](x), **options)
        attended = children["post_attention_layernorm"](attended)
        normed, x = add_and_norm(children["pre_feedforward_layernorm"], attended, x)
        return x + children["post_feedforward_layernorm"](children["mlp"](normed))

    def decode_step(self, x: Tensor, cache: GraphCache) -> Any:
        children = self._modules
        attended = children["self_attn"].decode_step(x, children["input_layernorm"], cache)
        x = x + children["post_attention_layernorm"](attended)
        fed = children["mlp"].decode_step(x, children["pre_feedforward_layernorm"])
        return x + children["post_feedforward_layernorm"](fed)
