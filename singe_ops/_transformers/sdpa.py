"""What `scaled_dot_product_attention` computes, copying keys and values only where it must."""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from singe_ops._ops.decoding import decode_attention
from singe_ops._transforms import is_transformed
from singe_ops.nn import repeat_kv

DECODE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_DECODE_WIDTH = 256
_MAX_DECODE_LENGTH = 16
# Past this head size, or with a mask, `enable_gqa` makes torch fall back to its unfused kernel.
_MAX_GQA_WIDTH = 256
# torch's fused kernels need heads, and rows of a mask, that start at multiples of these.
_HEAD_ALIGNMENT = 8
_MASK_ALIGNMENT = 16


def sdpa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    """The result, `[B, S, H * D]`. A mask, if there is one, says all about causality."""
    batch, heads, length, width = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads
    is_causal = is_causal and mask is None and length > 1
    if is_causal and k.shape[2] > length:  # The rest of a static cache is still empty.
        k, v = k[:, :, :length], v[:, :, :length]

    is_inference = not dropout and _is_plain_inference(q, k, v, mask)
    if is_inference and length <= _MAX_DECODE_LENGTH and width <= MAX_DECODE_WIDTH:
        result = _short_attention(q, k, v, mask, scale, is_causal)
    elif length == 1:
        # The query heads that share a key head pose as that head's tokens.
        if mask is not None and mask.shape[1] != 1:
            mask = mask.reshape(mask.shape[0], kv_heads, group, -1)
        q = q.reshape(batch, kv_heads, group, width)
        result = functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    else:
        is_grouped = group > 1
        if mask is not None or width > _MAX_GQA_WIDTH:
            k, v, is_grouped = repeat_kv(k, group), repeat_kv(v, group), False
        if is_inference and q.is_cuda and width % _HEAD_ALIGNMENT == 0:
            result = _attention_without_cudnn(q, k, v, mask, scale, is_causal, is_grouped)
        else:
            result = functional.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
            )
    if length > 1:
        result = result.transpose(1, 2)
    return result.reshape(batch, length, heads * width)


def _is_plain_inference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether nothing differentiates, traces, shards or casts this attention."""
    if is_transformed() or type(q) is not Tensor or q.dtype not in DECODE_DTYPES:
        return False
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, mask)):
        return False
    device = q.device.type
    if device not in ("cuda", "cpu"):
        return False
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else q.dtype
    is_mask_alike = mask is None or mask.dtype in (torch.bool, dtype)
    return is_mask_alike and q.dtype == k.dtype == v.dtype == dtype


def _short_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, is_causal: bool
) -> Tensor:
    batch, heads, length, width = q.shape
    if is_causal or length == 1:
        return decode_attention(q, k, v, mask, scale=scale)
    # The op hides later keys from a query, and this mask may not. So the queries pose as heads.
    if mask is not None:
        mask = mask.expand(-1, heads, length, -1).flatten(1, 2).unsqueeze(2)
    q = q.reshape(batch, heads * length, 1, width)
    return decode_attention(q, k, v, mask, scale=scale).view(batch, heads, length, width)


def _attention_without_cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    is_causal: bool,
    is_grouped: bool,
) -> Tensor:
    """cuDNN plans for 50 ms at each new length, and torch's switch for it reaches every thread."""
    call = cuda.SDPAParams(q, k, v, mask, 0.0, is_causal, is_grouped)
    if cuda.can_use_flash_attention(call):
        return torch._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[0]
    if cuda.can_use_efficient_attention(call) and not is_grouped:
        bias = None if mask is None else _aligned_bias(mask, q, k)
        return torch._scaled_dot_product_efficient_attention(
            q, k, v, bias, False, 0.0, is_causal, scale=scale
        )[0]
    return functional.scaled_dot_product_attention(
        q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped
    )


def _aligned_bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    length = k.shape[2]
    bias = q.new_full((*mask.shape[:-1], length + -length % _MASK_ALIGNMENT), -torch.inf)
    bias = bias[..., :length]
    bias = bias.masked_fill_(mask, 0.0) if mask.dtype == torch.bool else bias.copy_(mask)
    return bias.expand(*q.shape[:3], length)
