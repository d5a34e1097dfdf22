"""The few idle decoders that are kept from one call to the next."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from singe_ops._transformers.generation.decoder import Decoder, capture_failures
from singe_ops._transformers.generation.snapshot import snapshot

_MAX_KEPT = 4
_MAX_KEPT_SHARE_OF_MEMORY = 1 / 16

# For each model, its snapshot and the idle decoders that were made under it, oldest first.
_kept: WeakKeyDictionary[Any, tuple[object, dict[object, Decoder]]] = WeakKeyDictionary()
_kept_lock = threading.Lock()


@contextlib.contextmanager
def borrow_decoder(model: Any, source: Any, mask: Tensor | None) -> Iterator[Decoder]:
    """A decoder that no other thread has. After an error, it is dropped."""
    like = source.layers[0].keys.new_empty(source.layers[0].keys[:, :, :0].shape)
    # Any batch gets a mask, so that one graph serves it with and without padding.
    has_mask = len(like) > 1 or (mask is not None and not mask.all())
    stream = torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else None
    key = like.shape, like.dtype, has_mask, stream, torch.is_inference_mode_enabled()
    state = snapshot(model)
    with _kept_lock:
        if model not in _kept or _kept[model][0] != state:
            _kept[model] = state, {}
        idle = _kept[model][1]
        decoder = idle.pop(key, None) or Decoder(model, like, has_mask)

    yield decoder

    limit = _memory_of(like.device) * _MAX_KEPT_SHARE_OF_MEMORY
    with _kept_lock:
        if decoder.nbytes <= limit and model not in capture_failures:
            idle[key] = decoder
        while len(idle) > _MAX_KEPT or sum(each.nbytes for each in idle.values()) > limit:
            del idle[next(iter(idle))]


def release(model: Any) -> None:
    """Forgets all that is kept for `model`."""
    with _kept_lock:
        _kept.pop(model, None)
        capture_failures.pop(model, None)


def _memory_of(device: torch.device) -> float:
    if device.type != "cuda":
        return torch.inf
    return float(torch.cuda.get_device_properties(device).total_memory)
