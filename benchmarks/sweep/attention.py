"""Random cases of the attention ops, in the shapes and layouts that models give them."""

import random

import torch
from torch import Tensor

from benchmarks.harness import ops
from benchmarks.harness.case import Case, meta

_DTYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]
_QUERY_AND_KV_HEADS = [(8, 1), (14, 2), (16, 16), (28, 4), (32, 8), (64, 8)]
_HEAD_DIMS = [64, 80, 96, 128, 128, 256]
_HIDDEN_SIZES = [128, 576, 896, 1152, 2048, 3584, 4096, 5120, 8192]
_MLP_SIZES = [1536, 4864, 8192, 11008, 14336, 18944]
_BATCHES = [1, 1, 2, 3, 4, 8, 16]
_EPS = 1e-6


def draw(rng: random.Random, elements: int) -> Case:
    kind = rng.choice([_rope, _norm, _masked_softmax, _gate])
    return kind(rng, rng.choice(_DTYPES), elements)


def _rope(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    batch, head_dim = rng.choice(_BATCHES), rng.choice(_HEAD_DIMS)
    head_counts = rng.choice(_QUERY_AND_KV_HEADS)
    tokens = max(1, elements // (batch * sum(head_counts) * head_dim))
    parts = _projections(rng, dtype, batch * tokens, [heads * head_dim for heads in head_counts])
    q, k = (part.view(batch, tokens, -1, head_dim).transpose(1, 2) for part in parts)
    table = meta(dtype, rng.choice([1, batch]), tokens, head_dim)
    return ops.ROPE.on(q, k, table, table)


def _norm(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    hidden = rng.choice([*_HIDDEN_SIZES, rng.randint(33, 9000)])
    x, weight = meta(dtype, max(1, elements // hidden), hidden), meta(dtype, hidden)
    if rng.random() < 0.5:
        return ops.RMS_NORM.on(x, weight, _EPS)
    return ops.ADD_RMS_NORM.on(x, x, weight, _EPS)


def _masked_softmax(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    batch, (heads, _) = rng.choice(_BATCHES), rng.choice(_QUERY_AND_KV_HEADS)
    keys = rng.choice([1 << rng.randint(6, 13), rng.randint(33, 5000)])
    queries = max(1, elements // (batch * heads * keys))
    mask = meta(torch.bool, rng.choice([1, batch]), 1, rng.choice([1, queries]), keys)
    return ops.MASKED_SOFTMAX.on(meta(dtype, batch, heads, queries, keys), mask, 0.125)


def _gate(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    op, width = rng.choice([ops.SWIGLU, ops.GEGLU]), rng.choice(_MLP_SIZES)
    return op.on(*_projections(rng, dtype, max(1, elements // width), [width, width]))


def _projections(
    rng: random.Random, dtype: torch.dtype, rows: int, widths: list[int]
) -> list[Tensor]:
    """The results of separate matmuls, or the parts of one packed matmul's."""
    if rng.random() < 0.5:
        return [meta(dtype, rows, width) for width in widths]
    return list(torch.split(meta(dtype, rows, sum(widths)), widths, dim=1))
