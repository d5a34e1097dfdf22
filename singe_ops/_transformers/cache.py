"""Updates a `DynamicCache` without copying it at every token.

The cache stays an object of transformers' own classes, so any model can go on with it. Its keys
and values are merely views of larger buffers.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from singe_ops._appender import Appender
from singe_ops._transformers.known_code import require

_appenders: WeakKeyDictionary[object, Appender] = WeakKeyDictionary()


def check_cache_code() -> None:
    """Raises `UnrecognisedError` unless the methods that `append` stands in for are known."""
    require(DynamicCache.update, "cache update")
    require(DynamicLayer.update, "dynamic layer update")
    require(DynamicSlidingWindowLayer.update, "sliding layer update")


def append(cache: Any, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
    """`cache.update(k, v, index)`, or None if this update must be left to the cache."""
    if torch.compiler.is_compiling() or type(cache) is not DynamicCache:
        return None
    if cache.offloading or index >= len(cache.layers) or "update" in cache.__dict__:
        return None
    layer: Any = cache.layers[index]
    is_sliding = type(layer) is DynamicSlidingWindowLayer and not layer.record_past
    if not (is_sliding or type(layer) is DynamicLayer) or "update" in layer.__dict__:
        return None

    if not layer.is_initialized:
        layer.lazy_initialization(k, v)
    keys, values = layer.keys, layer.values
    if keys.dim() != 4:  # A layer starts from empty 1-d tensors.
        keys = values = None
    appender = _appenders.get(layer) or _appenders.setdefault(layer, Appender())
    keys, values = appender.append(keys, values, k, v)
    if is_sliding:
        layer.cumulative_length += k.shape[2]
        layer.keys, layer.values = appender.keep_last(keys, values, layer.sliding_window - 1)
    else:
        layer.keys, layer.values = keys, values
    return keys, values
