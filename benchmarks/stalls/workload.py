"""Common ops on batches whose size and length change at every step."""

import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from benchmarks.harness import ops
from benchmarks.harness.case import Case, meta
from benchmarks.harness.workloads.table import bf16, f32, mask

STEPS = 3000
_LARGEST_BATCH, _LONGEST = 64, 4096
_HIDDEN, _INNER, _VOCABULARY = 1024, 2816, 32000
_HEADS, _KEY_HEADS, _HEAD_SIZE = 16, 4, 64


class Batch(NamedTuple):
    size: int
    length: int
    lengths: list[int]  # of its sequences, the longest of which has `length`


def batches(count: int = STEPS, seed: int = 0) -> Iterator[Batch]:
    generator = random.Random(seed)
    for _ in range(count):
        size, length = generator.randint(1, _LARGEST_BATCH), generator.randint(1, _LONGEST)
        lengths = [length, *(generator.randint(1, length) for _ in range(size - 1))]
        generator.shuffle(lengths)
        yield Batch(size, length, lengths)


def _heads(batch: Batch, count: int) -> torch.Tensor:
    return bf16(batch.size, batch.length, count, _HEAD_SIZE).transpose(1, 2)


def _rows(batch: Batch, width: int) -> torch.Tensor:
    return bf16(batch.size, batch.length, width)


def _scores(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of a new token against a padded cache, and the mask of the padding."""
    return bf16(batch.size, 2 * _HEADS, 1, batch.length), mask(batch.size, 1, 1, batch.length)


def _rope(batch: Batch) -> Case:
    table = bf16(1, batch.length, _HEAD_SIZE)
    return ops.ROPE.on(_heads(batch, _HEADS), _heads(batch, _KEY_HEADS), table, table)


OPS: dict[str, Callable[[Batch], Case]] = {
    "masked_softmax": lambda b: ops.MASKED_SOFTMAX.on(*_scores(b), _HEAD_SIZE**-0.5),
    "concat": lambda b: ops.CONCAT.on([meta(torch.int64, length) for length in b.lengths], 0),
    "sum": lambda b: ops.SUM.on(bf16(b.size, b.length)),
    "rms_norm": lambda b: ops.RMS_NORM.on(_rows(b, _HIDDEN), bf16(_HIDDEN), 1e-6),
    "rope": _rope,
    "repeat_kv": lambda b: ops.REPEAT_KV.on(_heads(b, _KEY_HEADS), _HEADS // _KEY_HEADS),
    "swiglu": lambda b: ops.SWIGLU.on(_rows(b, _INNER), _rows(b, _INNER)),
    "masked_fill": lambda b: ops.MASKED_FILL.on(*_scores(b), -math.inf),
    "add": lambda b: ops.ADD.on(_rows(b, _HIDDEN), _rows(b, _HIDDEN)),
    "pad": lambda b: ops.PAD.on(f32(b.size, b.length), (0, 128 - b.length % 128)),
    "argmax": lambda b: ops.ARGMAX.on(f32(b.size, _VOCABULARY), 1),
}
