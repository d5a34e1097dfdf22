"""Appends to keys and values without copying what they already hold."""

import weakref

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from singe_ops._ops.attention import kv_append
from singe_ops._ops.movement import concat, copy_
from singe_ops._transforms import is_transformed

# A buffer gets room for an eighth more tokens than it must hold. Each token is then copied about
# nine times over a long generation, against once a step with `torch.cat`.
_ROOM_DIVISOR = 8
_MIN_ROOM = 64


class Appender:
    """`torch.cat` along dim 2 for the keys and values of one layer, in amortised constant time.

    Its results are the front of larger buffers. When the latest results come back, the new tokens
    go into the room behind them. Any other tensors, such as cropped or reordered ones, are copied
    to new buffers. So memory that a caller has seen is never written again.
    """

    def __init__(self) -> None:
        # Weak, so that the buffers are freed as soon as the caller drops their views.
        self._latest: tuple[weakref.ref[Tensor], weakref.ref[Tensor]] | None = None
        self._room = 0

    def __reduce__(self) -> tuple[type["Appender"], tuple[()]]:
        """A copy starts afresh, since two appenders must not share room."""
        return Appender, ()

    def append(
        self, keys: Tensor | None, values: Tensor | None, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`keys` followed by `k`, and `values` followed by `v`. None stands for no tokens."""
        if keys is None or values is None:
            keys, values = k[:, :, :0], v[:, :, :0]
        if not _can_write_in_place(keys, values, k, v):
            return concat([keys, k], 2), concat([values, v], 2)

        start, count = keys.shape[2], k.shape[2]
        if not self._has_room(keys, values, count):
            if is_traceable_wrapper_subclass(k):  # such as a DTensor, which has no strides to set
                return concat([keys, k], 2), concat([values, v], 2)
            self._latest = None
            self._room = count + max(_MIN_ROOM, (start + count) // _ROOM_DIVISOR)
            keys, values = _with_room(keys, self._room), _with_room(values, self._room)
        keys, values = _lengthened(keys, count), _lengthened(values, count)
        if torch.is_grad_enabled():
            # Autograd may have saved earlier results for a query's gradient. They do not change,
            # so write through aliases that leave their version alone.
            kv_append(keys.data, values.data, k, v, start)
        else:
            kv_append(keys, values, k, v, start)
        self._room -= count
        self._latest = weakref.ref(keys), weakref.ref(values)
        return keys, values

    def _has_room(self, keys: Tensor, values: Tensor, count: int) -> bool:
        return (
            self._latest is not None
            and self._latest[0]() is keys
            and self._latest[1]() is values
            and count <= self._room
            and keys.is_inference() == torch.is_inference_mode_enabled()
        )


def _can_write_in_place(keys: Tensor, values: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether nothing is traced, differentiated or promoted."""
    if is_transformed():
        return False
    if torch.is_grad_enabled() and any(x.requires_grad for x in (keys, values, k, v)):
        return False
    return keys.dtype == k.dtype and values.dtype == v.dtype


def _with_room(tokens: Tensor, room: int) -> Tensor:
    batch, heads, length, width = tokens.shape
    buffer = tokens.new_empty(batch, heads, length + room, width)
    buffer[:, :, length:].zero_()  # `torch.save` and pickle write a view's whole storage.
    front = buffer[:, :, :length]
    return copy_(front, tokens) if length else front


def _lengthened(front: Tensor, count: int) -> Tensor:
    batch, heads, length, width = front.shape
    return front.as_strided((batch, heads, length + count, width), front.stride())
