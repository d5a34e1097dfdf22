"""Workloads of the attention ops."""

from benchmarks.harness import ops
from benchmarks.harness.case import Case
from benchmarks.harness.workloads.table import RELAXED, Large, Small, Workload, bf16, mask


def _llama_rope(batch: int, tokens: int) -> Case:
    q, k = (bf16(batch, tokens, heads, 128).transpose(1, 2) for heads in (32, 8))
    return ops.ROPE.on(q, k, bf16(1, tokens, 128), bf16(1, tokens, 128))


WORKLOADS: list[Workload] = [
    Large("rope.prefill", _llama_rope(batch=4, tokens=4096)),
    Large("rms_norm.prefill", ops.RMS_NORM.on(bf16(16384, 4096), bf16(4096), 1e-6)),
    Large(
        "masked_softmax.causal",
        ops.MASKED_SOFTMAX.on(bf16(2, 32, 2048, 2048), mask(1, 1, 2048, 2048), 128**-0.5),
        RELAXED,
    ),
    Large("swiglu.prefill", ops.SWIGLU.on(bf16(4096, 14336), bf16(4096, 14336))),
    Small("decode.rope", _llama_rope(batch=1, tokens=1)),
    Small("decode.rms_norm", ops.RMS_NORM.on(bf16(1, 4096), bf16(4096), 1e-6)),
]
