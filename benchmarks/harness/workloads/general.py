"""Workloads of the movement, elementwise, fused and reduction ops."""

import math

import torch
from torch import Tensor

from benchmarks.harness import ops
from benchmarks.harness.case import Accuracy, Op
from benchmarks.harness.workloads.table import (
    RELAXED,
    Large,
    Small,
    Workload,
    bf16,
    f16,
    f32,
    mask,
    u8,
)


def _chain(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.where(a > 0, a * b + c, (a - c) ** 2).clamp(-3, 3)


def _adam(param: Tensor, grad: Tensor, m: Tensor, v: Tensor, lr: float) -> tuple[Tensor, ...]:
    m = 0.9 * m + 0.1 * grad
    v = 0.999 * v + 0.001 * grad * grad
    return param - lr * m / (v.sqrt() + 1e-8), m, v


_CHAIN = Op("chain", _chain, Accuracy.ROUNDED_EACH_STEP, fused=True)
_ADAM = Op("adam", _adam, Accuracy.ROUNDED_EACH_STEP, fused=True, positive_inputs=True)

# Each appearance of one of these in a row is a separate tensor at run time.
_SQUARE = bf16(8192, 8192)
_HIDDEN = bf16(16384, 4096)
_MLA_KEYS = [bf16(4096, 128, 256)[..., :128], bf16(4096, 1, 64).expand(-1, 128, -1)]
_LONG_CACHE = bf16(8, 8, 4096, 128)
_SHORT_CACHE = bf16(1, 8, 512, 128)

WORKLOADS: list[Workload] = [
    Large("concat.kv_append", ops.CONCAT.on([_LONG_CACHE, bf16(8, 1, 8, 128).transpose(1, 2)], 2)),
    Large("concat.last_dim", ops.CONCAT.on([bf16(16384, 2048)] * 2, 1)),
    Large("concat.mla_heads", ops.CONCAT.on(_MLA_KEYS, 2)),
    Large("concat.odd_widths", ops.CONCAT.on([bf16(65536, w) for w in (257, 3, 511)], 1), RELAXED),
    Large("concat.200_inputs", ops.CONCAT.on([f32(8192, 16)] * 200, 1)),
    Large("repeat_kv.prefill", ops.REPEAT_KV.on(bf16(4, 4096, 8, 128).transpose(1, 2), 4)),
    Large("repeat_kv.cache", ops.REPEAT_KV.on(_LONG_CACHE, 8)),
    Large("permute.heads", ops.PERMUTE.on(bf16(4, 4096, 32, 128), (0, 2, 1, 3))),
    Large("permute.2d_bf16", ops.PERMUTE.on(_SQUARE, (1, 0))),
    Large("permute.2d_f32_odd", ops.PERMUTE.on(f32(8191, 4099), (1, 0)), RELAXED),
    Large("permute.2d_u8", ops.PERMUTE.on(u8(16384, 8192), (1, 0))),
    Large("permute.last2", ops.PERMUTE.on(bf16(4, 32, 4096, 128), (0, 1, 3, 2))),
    Large("permute.nhwc3_to_nchw", ops.PERMUTE.on(f16(64, 512, 512, 3), (0, 3, 1, 2)), RELAXED),
    Large("slice.qkv", ops.SLICE.on(bf16(16384, 6144), (0, 0), (16384, 4096))),
    Large("pad.head_dim", ops.PAD.on(bf16(4, 32, 4096, 80), (0, 48))),
    Large("pad.image", ops.PAD.on(f16(32, 64, 128, 128), (1, 1, 1, 1))),
    Large(
        "masked_fill.causal",
        ops.MASKED_FILL.on(bf16(2, 32, 2048, 2048), mask(1, 1, 2048, 2048), -math.inf),
    ),
    Large(
        "masked_fill.padding",
        ops.MASKED_FILL.on(f32(16, 16, 512, 512), mask(16, 1, 1, 512), -math.inf),
    ),
    Large("where.dense", ops.WHERE.on(mask(8192, 8192), _SQUARE, _SQUARE)),
    Large("add.dense", ops.ADD.on(_SQUARE, _SQUARE)),
    Large("add.bias", ops.ADD.on(_HIDDEN, bf16(4096))),
    Large("add.transposed", ops.ADD.on(_SQUARE, _SQUARE.t())),
    Large("mul.mixed_dtype", ops.MUL.on(_HIDDEN, f32(16384, 1))),
    Large("logaddexp.dense", ops.LOGADDEXP.on(f32(8192, 4096), f32(8192, 4096))),
    Large("fuse.chain", _CHAIN.on(bf16(8192, 4096), bf16(8192, 4096), bf16(4096))),
    Large("fuse.adam", _ADAM.on(*[f32(4096, 4096)] * 4, 0.01)),
    Large("sum.all", ops.SUM.on(_SQUARE)),
    Large("sum.rows", ops.SUM.on(_HIDDEN, 1)),
    Large("sum.short_rows", ops.SUM.on(f32(4194304, 12), 1)),
    Large("sum.columns", ops.SUM.on(_HIDDEN, 0)),
    Large("sum.nchw_channels", ops.SUM.on(f16(64, 256, 56, 56), (0, 2, 3))),
    Large("amax.middle", ops.AMAX.on(bf16(64, 1024, 1024), 1)),
    Large("argmax.logits", ops.ARGMAX.on(bf16(256, 151936), 1), RELAXED),
    Large("logsumexp.logits", ops.LOGSUMEXP.on(bf16(1024, 128256), 1), RELAXED),
    Small("decode.concat", ops.CONCAT.on([_SHORT_CACHE, bf16(1, 8, 1, 128)], 2)),
    Small("decode.repeat_kv", ops.REPEAT_KV.on(_SHORT_CACHE, 4)),
    Small(
        "decode.masked_fill", ops.MASKED_FILL.on(bf16(1, 32, 1, 512), mask(1, 1, 1, 512), -math.inf)
    ),
    Small("decode.add", ops.ADD.on(bf16(1, 4096), bf16(1, 4096))),
    Small("decode.argmax", ops.ARGMAX.on(f32(1, 151936), 1), max_times_eager=0.5),
    Small("fuse.small_chain", _CHAIN.on(bf16(1, 4096), bf16(1, 4096), bf16(4096))),
    Small("fuse.small_adam", _ADAM.on(*[f32(4096)] * 4, 0.01)),
]
