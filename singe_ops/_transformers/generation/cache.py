"""Keys and values at addresses that a graph can keep."""

from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse import fuse
from singe_ops._ops.attention import kv_append

# A cache has room for half as many tokens again, and at least for a row's share of these.
_ROOM_IN_ALL_ROWS = 4096
_MIN_ROOM, _MAX_SHARE = 64, 1024
_CAPACITY_MULTIPLE = 64


class GraphCache:
    """The keys and values of the layers of one type, and all else that their attention reads.

    Only the first `length` positions hold anything. With a window, they leave out the part of the
    prompt that no new token sees. Buffers move only when `capacity` changes.
    """

    def __init__(self, window: int | None, like: Tensor, pairs: int, has_mask: bool) -> None:
        batch = len(like)
        self.window = window
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.mask = like.new_ones((batch, 1, 1, 0), dtype=torch.bool) if has_mask else None
        self.lengths = like.new_zeros(batch, dtype=torch.int32)
        self.cos = like.new_empty((batch, 1, pairs), dtype=torch.float32)
        self.sin = torch.empty_like(self.cos)
        self.capacity = self.length = self._loaded = 0

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers.values())

    def load(self, layers: dict[int, Any], mask: Tensor | None, free: bool) -> None:
        """Copies layers of transformers' cache. With `free`, each is emptied once it is copied."""
        length = next(iter(layers.values())).get_seq_length()
        if self.window is not None:
            length = min(length, self.window - 1)
        self.length = self._loaded = length
        if length >= self.capacity:
            self.layers.clear()
            self._raise_capacity()
        if self.mask is not None:
            self.mask.fill_(True)
            if mask is not None:
                self.mask[:, 0, 0, :length] = _last(mask, 1, length)
        for index, layer in layers.items():
            self._store(index, _last(layer.keys, 2, length), _last(layer.values, 2, length))
            if free:
                layer.keys = layer.values = None

    def add_position(self) -> None:
        """Makes room for one more token. The step writes it."""
        if self.length == self.capacity:
            self._raise_capacity()
            for index in self.layers:
                self._store(index, *self.layers[index])
        self.length += 1

    def write_tables(
        self, positions: Tensor, steps: int, frequencies: Tensor, scale: float
    ) -> None:
        """The rotary tables for `positions + steps`, where `positions` is `[B, 1, 1 or pairs]`."""
        _write_tables(self.cos, self.sin, positions.expand_as(self.cos), steps, frequencies, scale)

    def new_tokens(self, index: int, count: int) -> list[Tensor]:
        """The keys and values of the first `count` tokens that a layer got after `load`."""
        return [each.narrow(2, self._loaded, count) for each in self.layers[index]]

    def _raise_capacity(self) -> None:
        share = min(_ROOM_IN_ALL_ROWS // len(self.lengths), _MAX_SHARE)
        wanted = self.length + max(self.length // 2, share, _MIN_ROOM)
        self.capacity = wanted + -wanted % _CAPACITY_MULTIPLE
        if self.mask is not None:
            more = self.capacity - self.mask.shape[-1]
            self.mask = torch.nn.functional.pad(self.mask, (0, more), value=True)

    def _store(self, index: int, keys: Tensor, values: Tensor) -> None:
        if index not in self.layers or self.layers[index][0].shape[2] != self.capacity:
            shape = (*keys.shape[:2], self.capacity, keys.shape[3])
            self.layers[index] = keys.new_empty(shape), values.new_empty(shape)
        kv_append(*self.layers[index], keys, values, 0)


def _last(x: Tensor, dim: int, count: int) -> Tensor:
    return x.narrow(dim, x.shape[dim] - count, count)


@fuse
def _write_tables(
    cos: Tensor, sin: Tensor, positions: Tensor, steps: int, frequencies: Tensor, scale: float
) -> None:
    angles = (positions + steps).float() * frequencies.float()
    cos.copy_(angles.cos() * scale)
    sin.copy_(angles.sin() * scale)
