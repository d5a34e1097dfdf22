"""Eager attention with one pass over the scores, and no copy of a key or a value."""

import torch
from torch import Tensor

from singe_ops._fuse import fuse
from singe_ops._ops import attention
from singe_ops._ops.movement import transpose
from singe_ops._transformers.autocast import ignoring_autocast

masked_softmax = ignoring_autocast(attention.masked_softmax)


def eager_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result, `[B, S, H * D]`, and the weights, `[B, H, S, L]`. `mask` is additive."""
    batch, heads, length, width = q.shape
    _, kv_heads, kv_length, _ = k.shape
    # The query heads that share a key head are stacked as the rows of one matrix.
    rows = heads // kv_heads * length
    scores = q.reshape(batch, kv_heads, rows, width) @ k.mT
    scores = scores.view(batch, heads, length, kv_length)
    if softcap is not None:
        scores, scale = _scaled_tanh(scores, scale / softcap), softcap
    if sinks is not None:
        weights = _softmax_with_sinks(scores, mask, sinks, scale, v.dtype)
    elif scores.dtype == q.dtype:
        weights = masked_softmax(scores, mask, scale)
    else:  # Autocast narrows the matmul, but the stock weights have the dtype of `q`.
        weights = masked_softmax(scores.float(), mask, scale).to(q.dtype)
    del scores  # It is as large as the weights, and the backward pass does not need it.
    if dropout:
        weights = torch.nn.functional.dropout(weights, dropout)
    result = weights.view(batch, kv_heads, rows, kv_length) @ v
    if length > 1:
        result = transpose(result.view(batch, heads, length, width), 1, 2)
    return result.view(batch, length, heads * width), weights


@fuse
def _scaled_tanh(x: Tensor, scale: float) -> Tensor:
    return torch.tanh(x * scale)


@ignoring_autocast
@fuse
def _softmax_with_sinks(
    scores: Tensor, mask: Tensor | None, sinks: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    """Each head's sink is one more logit, whose share of the softmax goes nowhere."""
    logits = scores * scale if mask is None else scores * scale + mask
    sinks = sinks.view(-1, 1, 1)
    peak = torch.maximum(logits.amax(-1, keepdim=True), sinks).detach()
    odds = (logits - peak).exp()
    return (odds / (odds.sum(-1, keepdim=True) + (sinks - peak).exp())).to(dtype)
