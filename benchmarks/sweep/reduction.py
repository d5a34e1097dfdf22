"""Random cases of the reductions."""

import math
import random

import torch

from benchmarks.harness import ops
from benchmarks.harness.case import Case
from benchmarks.sweep import layouts

_FLOATS = [torch.bfloat16, torch.float16, torch.float32]
_REALS = [*_FLOATS, *_FLOATS, torch.float64]
_NUMBERS = [*_REALS, torch.int8, torch.int32, torch.int64]
# A long sum of magnitudes overflows float16, and an infinite result would check nothing.
_WIDE_RANGE = [dtype for dtype in _REALS if dtype != torch.float16]

_DTYPES_BY_OP = {
    **dict.fromkeys([ops.SUM, ops.AMAX, ops.AMIN, ops.ARGMAX, ops.ARGMIN], _NUMBERS),
    **dict.fromkeys([ops.MEAN, ops.NANSUM], _REALS),
    **dict.fromkeys([ops.SUM_SQUARE, ops.VECTOR_NORM], _WIDE_RANGE),
    ops.LOGSUMEXP: _FLOATS,
}


def draw(rng: random.Random, elements: int) -> Case:
    op = rng.choice([ops.SUM, *_DTYPES_BY_OP])
    dtype = rng.choice(_DTYPES_BY_OP[op])
    layout = rng.choice([*layouts.UNSHARED, layouts.dense, layouts.dense])
    keepdim = rng.random() < 0.25
    x = layout(rng, dtype, layouts.draw_shape(rng, elements))

    if op in (ops.ARGMAX, ops.ARGMIN):
        return op.on(x, rng.choice([None, *range(x.dim())]), keepdim)
    # Every non-empty set of axes is equally likely.
    axis_bits = rng.randrange(1, 1 << x.dim())
    dims = [dim for dim in range(x.dim()) if axis_bits >> dim & 1]
    if op is ops.VECTOR_NORM:
        return op.on(x, rng.choice([1, 2, 2, 3, math.inf]), dims, keepdim)
    return op.on(x, dims, keepdim)
