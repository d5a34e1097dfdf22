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
    rope_type: str

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        return [Function(cls.stock, "forward", ("rotary tables",))]

    @dynamic_rope_update  # type: ignore[untyped-decorator]
    def fused_forward(self, x: Tensor, position_ids: Tensor) -> Any:
        frequencies = self.inv_freq
        if frequencies.requires_grad or position_ids.requires_grad:
            return self.stock.forward(self, x, position_ids)
        return _tables(x, position_ids, frequencies, self.attention_scaling)

    def follows_length(self) -> bool:
        """Whether a call may change its frequencies."""
        return _follows_length(self.rope_type)

    def frequencies_at(
        self, positions: Tensor, steps: int, layer_type: str
    ) -> tuple[Tensor, float]:
        """Its frequencies and scale, as a call with `positions + steps` leaves them."""
        if self.follows_length():
            self(self.inv_freq, positions + steps)
        return self.inv_freq, self.attention_scaling


class GemmaRotaryEmbedding(Replacement):
    """It has frequencies for each type of layer."""

    summary = RotaryEmbedding.summary

    rope_type: dict[str, str]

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

    def follows_length(self) -> bool:
        return any(map(_follows_length, self.rope_type.values()))

    def frequencies_at(
        self, positions: Tensor, steps: int, layer_type: str
    ) -> tuple[Tensor, float]:
        name = f"{layer_type}_inv_freq"
        if _follows_length(self.rope_type[layer_type]):
            self(getattr(self, name), positions + steps, layer_type)
        return getattr(self, name), getattr(self, f"{layer_type}_attention_scaling")


def _follows_length(rope_type: str) -> bool:
    return "dynamic" in rope_type or rope_type == "longrope"


def _tables(
    like: Tensor, positions: Tensor, frequencies: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    frequencies = frequencies.to(like.device, torch.float32)
    angles = positions.unsqueeze(-1).float() * torch.cat((frequencies, frequencies))
    cos, sin = angles.cos(), angles.sin()
    if scale != 1.0:
        cos, sin = cos * scale, sin * scale
    return cos.to(like.dtype), sin.to(like.dtype)
