"""Destinations that show a write outside their own elements."""

import torch

from tests.support import layouts
from tests.support.tensors import byte_view, storage_bytes

MARGIN = 256  # bytes on each side; a multiple of every alignment that a plan looks at
PATTERN = 0xA5


def guarded(shape, dtype, device, layout=layouts.dense):
    """A tensor in a larger storage, every byte of which is PATTERN."""
    strides, offset = layout(shape)
    size = layouts.span(shape, strides, offset) * dtype.itemsize + 2 * MARGIN
    raw = torch.full((size,), PATTERN, dtype=torch.uint8, device=device)
    return raw.view(dtype).as_strided(shape, strides, offset + MARGIN // dtype.itemsize)


def assert_guard_intact(tensor):
    raw = storage_bytes(tensor).to("cpu", copy=True)
    byte_view(raw, tensor).fill_(PATTERN)
    stray = (raw != PATTERN).nonzero().flatten() - tensor.storage_offset() * tensor.element_size()
    assert not len(stray), f"{len(stray)} stray bytes, at {stray[:8].tolist()} from the start"


def assert_unwritten(tensor):
    assert (storage_bytes(tensor) == PATTERN).all(), "the destination was written"
