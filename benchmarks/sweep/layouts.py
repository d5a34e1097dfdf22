"""Random shapes, and the ways a tensor of a given shape can lie in memory."""

import math
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.harness.case import meta

Shape = Sequence[int]
Layout = Callable[[random.Random, torch.dtype, Shape], Tensor]

_TINY_INNER_DIM_RATE = 0.15
# Each cut dim can double the tensor that a box is taken from.
_MAX_CUT_DIMS = 3


def draw_shape(rng: random.Random, elements: int, rank: int | None = None) -> list[int]:
    """A shape of about `elements`. A third each have round, arbitrary and mixed extents."""
    rank = rank or rng.randint(2, 6)
    round_rate = rng.choice([0.0, 0.5, 1.0])
    inner = [rng.randint(2, 8)] if rng.random() < _TINY_INNER_DIM_RATE else []

    shares = sorted(rng.uniform(0.2, 1.0) for _ in range(rank - len(inner)))
    remaining = elements / math.prod(inner)
    extents = []
    # Smallest first, so that the largest extent makes up for the rounding of the others.
    for position, share in enumerate(shares):
        ideal = remaining ** (share / sum(shares[position:]))
        extents.append(_round_extent(ideal) if rng.random() < round_rate else max(2, round(ideal)))
        remaining /= extents[-1]
    rng.shuffle(extents)
    return extents + inner


def draw_permutation(rng: random.Random, rank: int) -> list[int]:
    """Any order of the dims but their own."""
    identity = list(range(rank))
    while (order := rng.sample(identity, rank)) == identity:
        pass
    return order


def draw_surroundings(rng: random.Random, box: Shape) -> tuple[list[int], list[int]]:
    """A shape of which `box` keeps at least half of each dim, and where the box starts in it."""
    whole, starts = list(box), [0] * len(box)
    for dim in rng.sample(range(len(box)), rng.randint(1, min(len(box), _MAX_CUT_DIMS))):
        # Half of the margins are simple fractions, as when a packed projection is split.
        fraction = rng.choice([0.5, 1.0]) if rng.random() < 0.5 else rng.random()
        margin = math.ceil(box[dim] * fraction)
        whole[dim] += margin
        starts[dim] = rng.choice([0, margin, rng.randint(0, margin)])
    return whole, starts


def dense(rng: random.Random, dtype: torch.dtype, shape: Shape) -> Tensor:
    return meta(dtype, *shape)


def misaligned(rng: random.Random, dtype: torch.dtype, shape: Shape) -> Tensor:
    offset = rng.choice([1, 2, 3, 5, 7])
    return meta(dtype, offset + math.prod(shape))[offset:].view(*shape)


def permuted(rng: random.Random, dtype: torch.dtype, shape: Shape) -> Tensor:
    return torch.empty_permuted(
        shape, draw_permutation(rng, len(shape)), dtype=dtype, device="meta"
    )


def sliced(rng: random.Random, dtype: torch.dtype, shape: Shape) -> Tensor:
    whole, starts = draw_surroundings(rng, shape)
    view = meta(dtype, *whole)
    for dim, (start, size) in enumerate(zip(starts, shape, strict=True)):
        view = view.narrow(dim, start, size)
    return view


def broadcast(rng: random.Random, dtype: torch.dtype, shape: Shape) -> Tensor:
    repeated = rng.sample(range(len(shape)), rng.randint(1, len(shape) - 1))
    stored = [1 if dim in repeated else size for dim, size in enumerate(shape)]
    return meta(dtype, *stored).expand(*shape)


# The layouts in which every element has an address of its own.
UNSHARED: list[Layout] = [dense, misaligned, permuted, sliced]


def _round_extent(ideal: float) -> int:
    """The nearest number with at most two significant bits, such as 64, 96 or 128."""
    step = 1 << max(0, int(ideal).bit_length() - 2)
    return max(2, round(ideal / step) * step)
