"""Random cases of the elementwise ops."""

import random

import torch
from torch import Tensor

from benchmarks.harness import ops
from benchmarks.harness.case import Case
from benchmarks.sweep import layouts

_FLOATS = [torch.bfloat16, torch.float16, torch.float32]
_INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
_REALS = [*_FLOATS, *_FLOATS, torch.float64]
_NUMBERS = [*_REALS, *_INTEGERS]

_MIXED_DTYPE_RATE = 0.25

_DTYPES_BY_OP = {
    **dict.fromkeys([ops.ADD, ops.SUB, ops.MUL, ops.MAXIMUM, ops.EQ, ops.LT], _NUMBERS),
    **dict.fromkeys([ops.WHERE, ops.MASKED_FILL, ops.CLAMP], _NUMBERS),
    **dict.fromkeys([ops.DIV, ops.SQUARED_DIFFERENCE, ops.FMA, ops.LERP, ops.CAST], _REALS),
    **dict.fromkeys([ops.POW, ops.HYPOT, ops.ATAN2, ops.LOGADDEXP, ops.XLOGY], _FLOATS),
    ops.REMAINDER: _FLOATS,
    **dict.fromkeys([ops.BITWISE_AND, ops.BITWISE_XOR], _INTEGERS),
}


def draw(rng: random.Random, elements: int) -> Case:
    op = rng.choice(list(_DTYPES_BY_OP))
    dtype = rng.choice(_DTYPES_BY_OP[op])
    # Floats mix with floats and integers with integers, whose promotions lose nothing.
    kindred = _FLOATS if dtype.is_floating_point else _INTEGERS
    other_dtype = rng.choice([other for other in kindred if other != dtype])
    second_dtype = other_dtype if rng.random() < _MIXED_DTYPE_RATE else dtype
    shape = layouts.draw_shape(rng, elements)

    def operand(dtype: torch.dtype) -> Tensor:
        layout = rng.choice(
            [*layouts.UNSHARED, layouts.dense, layouts.broadcast, layouts.broadcast]
        )
        return layout(rng, dtype, shape)

    x = rng.choice([*layouts.UNSHARED, layouts.dense, layouts.dense])(rng, dtype, shape)
    match op:
        case ops.CAST:
            return op.on(x, other_dtype)
        case ops.CLAMP:
            return op.on(x, 0, 1 if dtype.is_floating_point else 100)
        case ops.MASKED_FILL:
            return op.on(x, operand(torch.bool), 7)
        case ops.WHERE:
            return op.on(operand(torch.bool), x, operand(second_dtype))
        case ops.FMA:
            return op.on(x, operand(second_dtype), operand(dtype))
        case ops.LERP:
            return op.on(x, operand(dtype), operand(dtype) if rng.random() < 0.5 else 0.25)
        case _:
            return op.on(x, operand(second_dtype))
