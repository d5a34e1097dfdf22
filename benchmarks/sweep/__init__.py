"""Seeded random cases, which find the cliffs that the named workloads step around."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.case import Case
from benchmarks.sweep import elementwise, movement, reduction

MIN_BYTES, MAX_BYTES = 64 << 20, 256 << 20
_TRIAL_ELEMENTS = 1 << 25


class Family(NamedTuple):
    # Draws a case whose main tensor has about the given number of elements.
    draw: Callable[[random.Random, int], Case]
    default_cases: int


FAMILIES = {
    "movement": Family(movement.draw, 300),
    "elementwise": Family(elementwise.draw, 150),
    "reduction": Family(reduction.draw, 150),
}


def draw_case(family: str, index: int, seed: int = 0) -> Case:
    """The same case for the same arguments, whichever other cases are drawn."""
    rng = random.Random(f"{family} {index} {seed}")
    draw = FAMILIES[family].draw
    while True:
        wanted_bytes = MIN_BYTES * (MAX_BYTES / MIN_BYTES) ** rng.random()
        # Bytes per element depend on the op, dtypes and broadcasts drawn. Learning that from a
        # trial with the same choices keeps the size limits from favouring some over others.
        choices = rng.getrandbits(64)
        trial = draw(random.Random(choices), _TRIAL_ELEMENTS)
        elements = math.ceil(_TRIAL_ELEMENTS * wanted_bytes / trial.nbytes)
        case = draw(random.Random(choices), elements)
        if MIN_BYTES <= case.nbytes <= MAX_BYTES:
            return case
