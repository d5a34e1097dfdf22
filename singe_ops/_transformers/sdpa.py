"""Attention by `scaled_dot_product_attention`, copying keys and values only where it must."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from singe_ops.nn import repeat_kv

# Past this head size, or with a mask, `enable_gqa` makes torch fall back to its unfused kernel.
_MAX_GQA_WIDTH = 256
# The fused kernel pads a mask unless its rows start at multiples of this.
_MASK_ALIGNMENT = 16


def sdpa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout: float,
    is_causal: bool,
    layer_index: int,
) -> Tensor:
    """The result, `[B, S, H * D]`. A mask, if there is one, says all about causality."""
    batch, heads, length, width = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads

    if length == 1:
        # The query heads that share a key head pose as that head's tokens.
        if mask is not None:
            mask = _additive(mask, q.dtype, layer_index)
            if mask.shape[1] != 1:
                mask = mask.reshape(mask.shape[0], kv_heads, group, -1)
        q = q.reshape(batch, kv_heads, group, width)
        result = functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
        return result.reshape(batch, 1, heads * width)

    is_causal = is_causal and mask is None
    if is_causal and k.shape[2] > length:  # The rest of a static cache is still empty.
        k, v = k[:, :, :length], v[:, :, :length]
    is_grouped = group > 1
    if mask is not None or width > _MAX_GQA_WIDTH:
        k, v, is_grouped = repeat_kv(k, group), repeat_kv(v, group), False
    result = functional.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
    )
    return result.transpose(1, 2).reshape(batch, length, heads * width)


class _Converted(NamedTuple):
    additive: Tensor
    version: int
    layer_index: int


_converted = WeakIdKeyDictionary()


def _additive(mask: Tensor, dtype: torch.dtype, layer_index: int) -> Tensor:
    """What torch would make of a bool mask in every layer, made once for all of them."""
    # An inference tensor does not count its changes, and a hook may make one between two layers.
    if mask.dtype != torch.bool or torch.compiler.is_compiling() or mask.is_inference():
        return mask
    # Only later layers reuse a conversion, so each step, and each CUDA graph, makes its own.
    version = mask._version
    known: _Converted | None = _converted.get(mask)  # type: ignore[no-untyped-call]
    if (
        known is not None
        and known.layer_index < layer_index
        and known.version == version
        and known.additive.dtype == dtype
    ):
        additive = known.additive
    else:
        *leading, length = mask.shape
        padded = (*leading, length + -length % _MASK_ALIGNMENT)
        additive = mask.new_full(padded, -torch.inf, dtype=dtype)[..., :length]
        additive.masked_fill_(mask, 0.0)
    _converted[mask] = _Converted(additive, version, layer_index)
    return additive
