"""The tables of cosines and sines, in as few calls as will make them.

Releases differ on whether gradients pass through the tables, so those are left to the stock code.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import dynamic_rope_update

from singe_ops._transformers.guard import Function
from singe_ops._transformers.replacement import Replacement


class RotaryEmbedding(Replacement):
    summary = "rotary tables in fewer calls"

    inv_freq: Tensor
    attention_scaling: float

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        return [Function(cls.stock, "forward", ("rotary tables",))]

    @dynamic_rope_update  # type: ignore[untyped-decorator]
    def fused_forward(self, x: Tensor, position_ids: Tensor) -> Any:
        frequencies = self.inv_freq
        if frequencies.requires_grad or position_ids.requires_grad:
            return self.stock.forward(self, x, position_ids)
        return _tables(x, position_ids, frequencies, self.attention_scaling)


class GemmaRotaryEmbedding(Replacement):
    """It has frequencies for each type of layer."""

    summary = RotaryEmbedding.summary

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        return [Function(cls.stock, "forward", ("gemma rotary tables",))]

    @dynamic_rope_update  # type: ignore[untyped-decorator]
    def fused_forward(self, x: Tensor, position_ids: Tensor, layer_type: str) -> Any:
        frequencies = getattr(self, f"{layer_type}_inv_freq")
        if frequencies.requires_grad or position_ids.requires_grad:
            return self.stock.forward(self, x, position_ids, layer_type)
        scale = getattr(self, f"{layer_type}_attention_scaling")
        return _tables(x, position_ids, frequencies, scale)


def _tables(
    like: Tensor, positions: Tensor, frequencies: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    frequencies = frequencies.to(like.device, torch.float32)
    angles = positions.unsqueeze(-1).float() * torch.cat((frequencies, frequencies))
    cos, sin = angles.cos(), angles.sin()
    if scale != 1.0:
        cos, sin = cos * scale, sin * scale
    return cos.to(like.dtype), sin.to(like.dtype)
