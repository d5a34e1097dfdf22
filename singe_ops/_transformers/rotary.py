"""The tables of cosines and sines, in as few calls as will make them.

Releases differ on whether gradients pass through the tables, so those are left to the stock code.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import dynamic_rope_update

from singe_ops._transformers.fingerprint import has_decorator_from
from singe_ops._transformers.guard import Function
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.replacement import Replacement

_AXES = 3  # time, height and width


class _Variant(NamedTuple):
    has_pair_tables: bool = False
    """There is an entry for each pair of channels. Otherwise those entries come twice."""
    is_float32: bool = False
    has_axes: bool = False
    """Each section of the frequencies goes by the position along one of three axes."""


class Rotary(Replacement):
    summary = "rotary tables in fewer calls"
    variant: ClassVar[_Variant]

    mrope_section: list[int]

    @classmethod
    def helpers(cls, variant: _Variant) -> list[Function]:
        if not has_decorator_from(cls.stock.forward, dynamic_rope_update.__module__):
            raise UnrecognisedError("its forward lacks transformers' dynamic_rope_update")
        sections = Function(cls.stock, "recomposition_frequencies", ("qwen-vl sections",))
        return [sections] if variant.has_axes else []

    def matches_stock(self) -> bool:
        return self._guard.holds() and "recomposition_frequencies" not in self.__dict__

    def positions_of_pairs(self, positions: Tensor) -> Tensor:
        """`[B, S]` or `[axes, B, S]` as `[B, S, 1 or pairs]`."""
        positions = positions.unsqueeze(-1)
        if not self.variant.has_axes:
            return positions
        axes = positions.expand(_AXES, -1, -1, -1)
        sections = enumerate(self.mrope_section)
        return torch.cat([axes[index % _AXES].expand(-1, -1, size) for index, size in sections], -1)

    def _tables(
        self, like: Tensor, positions: Tensor, frequencies: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        variant = self.variant
        frequencies = frequencies.to(like.device, torch.float32)
        angles = self.positions_of_pairs(positions).float() * frequencies
        if not variant.has_pair_tables:
            angles = torch.cat((angles, angles), -1)
        cos, sin = angles.cos(), angles.sin()
        if scale != 1.0:
            cos, sin = cos * scale, sin * scale
        return (cos, sin) if variant.is_float32 else (cos.to(like.dtype), sin.to(like.dtype))


class RotaryEmbedding(Rotary):
    variants: ClassVar[dict[str, _Variant]] = {
        "rotary tables": _Variant(),
        "gpt-oss rotary tables": _Variant(has_pair_tables=True),
        "olmo2 rotary tables": _Variant(is_float32=True),
        "qwen-vl rotary tables": _Variant(has_axes=True),
    }

    inv_freq: Tensor
    attention_scaling: float
    rope_type: str

    @dynamic_rope_update  # type: ignore[untyped-decorator]
    def fused_forward(self, x: Tensor, position_ids: Tensor) -> Any:
        frequencies = self.inv_freq
        if frequencies.requires_grad or position_ids.requires_grad:
            return self.stock.forward(self, x, position_ids)
        return self._tables(x, position_ids, frequencies, self.attention_scaling)

    def count_pairs(self, layer_type: str) -> int:
        return len(self.inv_freq)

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


class RotaryEmbeddingByLayerType(Rotary):
    variants: ClassVar[dict[str, _Variant]] = {
        "gemma rotary tables": _Variant(),
        "olmo3 rotary tables": _Variant(is_float32=True),
    }

    rope_type: dict[str, str]

    @dynamic_rope_update  # type: ignore[untyped-decorator]
    def fused_forward(self, x: Tensor, position_ids: Tensor, layer_type: str) -> Any:
        frequencies = getattr(self, f"{layer_type}_inv_freq")
        if frequencies.requires_grad or position_ids.requires_grad:
            return self.stock.forward(self, x, position_ids, layer_type)
        scale = getattr(self, f"{layer_type}_attention_scaling")
        return self._tables(x, position_ids, frequencies, scale)

    def count_pairs(self, layer_type: str) -> int:
        return len(getattr(self, f"{layer_type}_inv_freq"))

    def follows_length(self) -> bool:
        return any(map(_follows_length, self.rope_type.values()))

    def frequencies_at(
        self, positions: Tensor, steps: int, layer_type: str
    ) -> tuple[Tensor, float]:
        name = f"{layer_type}_inv_freq"
        if _follows_length(self.rope_type[layer_type]):
            self(getattr(self, name), positions + steps, layer_type)
        return getattr(self, name), getattr(self, f"{layer_type}_attention_scaling")


GemmaRotaryEmbedding = RotaryEmbeddingByLayerType  # Pickles of earlier releases name it.


def _follows_length(rope_type: str) -> bool:
    return "dynamic" in rope_type or rope_type == "longrope"
