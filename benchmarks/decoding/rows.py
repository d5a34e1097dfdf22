"""The calls that are timed, and their targets."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import singe_ops
from benchmarks.harness.case import Accuracy, Case, Op
from benchmarks.harness.result import SINGE, Result
from benchmarks.harness.targets import Verdict, at_least, at_most
from benchmarks.harness.workloads.table import bf16, f32, mask

_LARGE_CACHE_BYTES, _MIN_SPEED = 32_000_000, 0.85
_SHORT_CACHE, _MAX_SHORT_US = "attention.1x512x64", 5.0

_TEMPERATURE, _TOP_K, _TOP_P = 0.7, 50, 0.9


def _sdpa(q: Tensor, k: Tensor, v: Tensor, attends: Tensor | None = None) -> Tensor:
    """The heads that share keys become one head's queries, so that a mask repeats no keys."""
    grouped = q.view(q.shape[0], k.shape[1], -1, q.shape[-1])
    attended = torch.nn.functional.scaled_dot_product_attention(grouped, k, v, attends)
    return attended.reshape(q.shape)


def _filter_and_draw(logits: Tensor) -> Tensor:
    """The steps that transformers takes."""
    scores = logits / _TEMPERATURE
    scores = scores.masked_fill(scores < scores.topk(_TOP_K).values[:, -1:], -torch.inf)
    rising, order = scores.sort()
    is_rare = rising.softmax(-1).cumsum(-1) <= 1 - _TOP_P
    scores = scores.masked_fill(is_rare.scatter(1, order, is_rare), -torch.inf)
    return torch.multinomial(scores.softmax(-1), 1)[:, 0]


def _seeded(draw: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Outside a graph, both sides draw from one seed, so that their tokens can be compared."""

    def seeded(logits: Tensor) -> Tensor:
        if logits.is_cuda and not torch.cuda.is_current_stream_capturing():
            torch.cuda.manual_seed(0)
        return draw(logits)

    return seeded


class _Sample(Op):
    @functools.cached_property
    def singe(self) -> Callable[[Tensor], Tensor]:
        options = {"temperature": _TEMPERATURE, "top_k": _TOP_K, "top_p": _TOP_P}
        return _seeded(lambda logits: singe_ops.sample(logits, **options))  # type: ignore[arg-type]


_ATTENTION = Op("decode_attention", _sdpa, Accuracy.ROUNDED_EACH_STEP)
_SAMPLE = _Sample("sample", _seeded(_filter_and_draw), Accuracy.BIT_EXACT)


def _attention(batch: int, keys: int, size: int, masked: bool = False) -> Case:
    cache = bf16(batch, 8, keys, size)
    masks = [mask(batch, 1, 1, keys)] if masked else []
    return _ATTENTION.on(bf16(batch, 32, 1, size), cache, cache, *masks)


# Each is batch x keys x head size, with 32 query heads and 8 key heads.
_CACHES = [(1, 512, 64), (8, 2048, 64), (16, 2048, 64), (1, 32768, 64)]
_CACHES += [(1, 8192, 128), (8, 1024, 128), (20, 1024, 128), (16, 4096, 128)]

ROWS = {
    **{
        f"attention.{'x'.join(map(str, sizes))}{'.masked' * masked}": _attention(*sizes, masked)
        for sizes in _CACHES
        for masked in (False, True)
    },
    **{f"sample.{batch}x151936": _SAMPLE.on(f32(batch, 151936)) for batch in (1, 16, 64)},
}


def judge(result: Result) -> list[Verdict]:
    if result.name.startswith(_SHORT_CACHE):
        return [at_most("us", result.device_us[SINGE], _MAX_SHORT_US)]
    is_large = result.name.startswith("attention") and result.nbytes >= _LARGE_CACHE_BYTES
    return [at_least("speed", result.speed(), _MIN_SPEED)] if is_large else []
