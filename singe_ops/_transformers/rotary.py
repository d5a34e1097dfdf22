"""The tables of cosines and sines, in as few calls as will make them."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import dynamic_rope_update

from singe_ops._transformers.known_code import require
from singe_ops._transformers.replacement import Replacement


class RotaryEmbedding(Replacement):
    summary = "rotary tables in fewer calls"

    inv_freq: Tensor
    attention_scaling: float

    @classmethod
    def adapt(cls) -> None:
        require(cls.stock.forward, "rotary tables")

    @dynamic_rope_update  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        return _tables(x, position_ids, self.inv_freq, self.attention_scaling)


class GemmaRotaryEmbedding(Replacement):
    """It has frequencies for each type of layer."""

    summary = RotaryEmbedding.summary

    @classmethod
    def adapt(cls) -> None:
        require(cls.stock.forward, "gemma rotary tables")

    @dynamic_rope_update  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str) -> tuple[Tensor, Tensor]:
        frequencies = getattr(self, f"{layer_type}_inv_freq")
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
