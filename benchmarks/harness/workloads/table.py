"""The kinds of row in a table of workloads, and shorthand for their inputs."""

from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.harness.case import Case, meta

# The speed asked of workloads with odd widths, or with much arithmetic for each byte.
RELAXED = 0.85


@dataclass(frozen=True)
class Large:
    """Bound by memory bandwidth, so judged against the floor."""

    name: str
    case: Case
    min_speed: float = 0.92


@dataclass(frozen=True)
class Small:
    """Bound by the cost of a launch, so judged against the peers and on host time."""

    name: str
    case: Case
    max_times_eager: float | None = None


Workload = Large | Small

bf16 = partial(meta, torch.bfloat16)
f16 = partial(meta, torch.float16)
f32 = partial(meta, torch.float32)
u8 = partial(meta, torch.uint8)
mask = partial(meta, torch.bool)
