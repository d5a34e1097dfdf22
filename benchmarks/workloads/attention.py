"""Workloads of the attention ops. The eager expressions are those of a transformers Llama."""

import math

import torch
from torch import Tensor

from benchmarks.case import Accuracy, Case, Op
from benchmarks.workloads.table import RELAXED, Large, Small, Workload, bf16, mask


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos.unsqueeze(1) + torch.cat((-second, first), dim=-1) * sin.unsqueeze(1)

    return rotate(q), rotate(k)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def _masked_softmax(x: Tensor, hidden: Tensor, scale: float) -> Tensor:
    scores = (x * scale).masked_fill(hidden, -math.inf)
    return scores.softmax(-1, dtype=torch.float32).to(x.dtype)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


_ROPE = Op("rope", _rope, Accuracy.ROUNDED_EACH_STEP)
_RMS_NORM = Op("rms_norm", _rms_norm, Accuracy.ROUNDED_EACH_STEP)
_MASKED_SOFTMAX = Op("masked_softmax", _masked_softmax, Accuracy.ROUNDED_EACH_STEP)
_SWIGLU = Op("swiglu", _swiglu, Accuracy.ROUNDED_EACH_STEP)


def _llama_rope(batch: int, tokens: int) -> Case:
    q, k = (bf16(batch, tokens, heads, 128).transpose(1, 2) for heads in (32, 8))
    return _ROPE.on(q, k, bf16(1, tokens, 128), bf16(1, tokens, 128))


WORKLOADS: list[Workload] = [
    Large("rope.prefill", _llama_rope(batch=4, tokens=4096)),
    Large("rms_norm.prefill", _RMS_NORM.on(bf16(16384, 4096), bf16(4096), 1e-6)),
    Large(
        "masked_softmax.causal",
        _MASKED_SOFTMAX.on(bf16(2, 32, 2048, 2048), mask(1, 1, 2048, 2048), 128**-0.5),
        RELAXED,
    ),
    Large("swiglu.prefill", _SWIGLU.on(bf16(4096, 14336), bf16(4096, 14336))),
    Small("decode.rope", _llama_rope(batch=1, tokens=1)),
    Small("decode.rms_norm", _RMS_NORM.on(bf16(1, 4096), bf16(4096), 1e-6)),
]
