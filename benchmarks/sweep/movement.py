"""Random cases of the ops that only move data."""

import itertools
import random

import torch
from torch import Tensor

from benchmarks.harness import ops
from benchmarks.harness.case import Case
from benchmarks.sweep import layouts
from benchmarks.sweep.layouts import Shape, draw_shape

# Elements of 1, 2, 2, 4, 4, 8 and 16 bytes.
_DTYPES = [
    torch.uint8,
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.int32,
    torch.int64,
    torch.complex128,
]
# torch's own reflect and replicate kernels put batch and channels on grid axes with this limit.
_MAX_GRID_EXTENT = 65535


def draw(rng: random.Random, elements: int) -> Case:
    kinds = [_permute, _transpose, _materialize, _copy, _slice, _pad, _concat, _repeat_kv]
    (kind,) = rng.choices(kinds, weights=[3, 1, 1, 2, 2, 3, 2, 1])
    return kind(rng, rng.choice(_DTYPES), elements)


def _source(rng: random.Random, dtype: torch.dtype, shape: Shape) -> Tensor:
    """An input for an op that rearranges it anyway."""
    layout = layouts.dense if rng.random() < 0.5 else rng.choice(layouts.UNSHARED)
    return layout(rng, dtype, shape)


def _permute(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    x = _source(rng, dtype, draw_shape(rng, elements))
    return ops.PERMUTE.on(x, layouts.draw_permutation(rng, x.dim()))


def _transpose(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    x = _source(rng, dtype, draw_shape(rng, elements))
    return ops.TRANSPOSE.on(x, *rng.sample(range(x.dim()), 2))


def _materialize(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    layout = rng.choice([layouts.misaligned, layouts.permuted, layouts.sliced, layouts.broadcast])
    return ops.MATERIALIZE.on(layout(rng, dtype, draw_shape(rng, elements)))


def _copy(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    shape = draw_shape(rng, elements)
    dst, src = rng.choice(layouts.UNSHARED), rng.choice([*layouts.UNSHARED, layouts.broadcast])
    return ops.COPY.on(dst(rng, dtype, shape), src(rng, dtype, shape))


def _slice(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    layout = rng.choice([layouts.dense, layouts.dense, layouts.misaligned, layouts.permuted])
    sizes = draw_shape(rng, elements)
    whole, starts = layouts.draw_surroundings(rng, sizes)
    return ops.SLICE.on(layout(rng, dtype, whole), starts, sizes)


def _pad(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    mode = rng.choice(["constant", "constant", "reflect", "replicate", "circular"])
    padded_dims = rng.randint(1, 3)
    if mode == "constant":
        shape = draw_shape(rng, elements)
    else:
        # These modes take one or two dims ahead of the padded ones.
        rank = padded_dims + rng.randint(1, 2)
        shape = draw_shape(rng, elements, rank)
        while max(shape[:-padded_dims]) > _MAX_GRID_EXTENT:
            shape = draw_shape(rng, elements, rank)
    amounts = []
    for size in reversed(shape[-padded_dims:]):
        most = min(size - 1, rng.choice([1, 4, 64]))
        amounts += [rng.randint(0, most), rng.randint(1, most)]
    return ops.PAD.on(_source(rng, dtype, shape), amounts, mode)


def _concat(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    count = rng.choice([2, 2, 3, 4, 8, 32])
    shape = draw_shape(rng, elements)
    dim = rng.randrange(len(shape))
    extent = shape[dim]
    count = min(count, extent)
    if rng.random() < 0.5:
        cuts = [extent * piece // count for piece in range(1, count)]
    else:
        cuts = sorted(rng.sample(range(1, extent), count - 1))
    # Half of the cases are all dense, which many independent draws would almost never be.
    layout = rng.choice([layouts.dense, _source])
    pieces = [
        layout(rng, dtype, [*shape[:dim], end - start, *shape[dim + 1 :]])
        for start, end in itertools.pairwise([0, *cuts, extent])
    ]
    return ops.CONCAT.on(pieces, dim)


def _repeat_kv(rng: random.Random, dtype: torch.dtype, elements: int) -> Case:
    batch, heads, n_rep = rng.randint(1, 16), rng.choice([1, 2, 4, 5, 8]), rng.randint(2, 8)
    head_dim = rng.choice([64, 80, 96, 128, 256, rng.randint(17, 255)])
    tokens = max(2, elements // (batch * heads * head_dim))
    return ops.REPEAT_KV.on(_source(rng, dtype, [batch, heads, tokens, head_dim]), n_rep)
