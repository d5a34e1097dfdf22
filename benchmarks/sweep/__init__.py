"""Seeded random cases, which find the cliffs that the named workloads step around."""

import functools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks.harness.case import Case
from benchmarks.harness.workloads import WORKLOADS, Large
from benchmarks.sweep import attention, elementwise, movement, reduction
from benchmarks.sweep.shrink import shrink

_TRIAL_ELEMENTS = 1 << 25

# Each draws a case whose main tensor has about the given number of elements.
FAMILIES: dict[str, Callable[[random.Random, int], Case]] = {
    "movement": movement.draw,
    "elementwise": elementwise.draw,
    "reduction": reduction.draw,
    "attention": attention.draw,
}


@dataclass(frozen=True)
class Band:
    """A range of the bytes that a case moves, and what the sweep does in it."""

    min_bytes: int
    max_bytes: int
    cases_by_family: Mapping[str, int]
    # Where a launch's own cost counts, the only target is eager's time.
    has_floor_targets: bool
    # Each large workload is also shrunk to at most each of these sizes.
    shrunk_kib: tuple[int, ...] = ()


LARGE = Band(
    64 << 20,
    256 << 20,
    {"movement": 300, "elementwise": 150, "reduction": 150},
    has_floor_targets=True,
)
MIDDLE = Band(
    256 << 10,
    32 << 20,
    {"movement": 120, "elementwise": 80, "reduction": 80, "attention": 60},
    has_floor_targets=False,
    shrunk_kib=(1024, 2048, 8192, 32768),
)


def name_cases(band: Band, seed: int, count: int | None = None) -> dict[str, Callable[[], Case]]:
    """How to make each case, by a name that starts with its family. `count` is for each family."""
    makers: dict[str, Callable[[], Case]] = {
        f"{family}.{index}": functools.partial(draw_case, family, index, seed, band)
        for family, default_count in band.cases_by_family.items()
        for index in range(count or default_count)
    }
    return makers | {
        f"shrunk.{name}.{kib}k": functools.partial(shrink, workload.case, kib << 10)
        for name, workload in WORKLOADS.items()
        if isinstance(workload, Large)
        for kib in band.shrunk_kib
    }


def draw_case(family: str, index: int, seed: int = 0, band: Band = LARGE) -> Case:
    """The same case for the same arguments, whichever other cases are drawn."""
    rng = random.Random(f"{family} {index} {seed}")
    draw = FAMILIES[family]
    while True:
        wanted_bytes = band.min_bytes * (band.max_bytes / band.min_bytes) ** rng.random()
        # Bytes per element depend on the op, dtypes and broadcasts drawn. Learning that from a
        # trial with the same choices keeps the size limits from favouring some over others.
        choices = rng.getrandbits(64)
        trial = draw(random.Random(choices), _TRIAL_ELEMENTS)
        elements = math.ceil(_TRIAL_ELEMENTS * wanted_bytes / trial.nbytes)
        case = draw(random.Random(choices), elements)
        if band.min_bytes <= case.nbytes <= band.max_bytes:
            return case
