"""Where DTensor's shards begin and end along a dim."""

import dataclasses
from typing import NamedTuple, TypeAlias

# Names a dim, and those of a call's other tensors that correspond to it.
Label: TypeAlias = int


class Extent(NamedTuple):
    start: int
    length: int


@dataclasses.dataclass(frozen=True)
class Cuts:
    """The mesh dims that shard one dim of a tensor, in turn. There may be none."""

    counts: tuple[int, ...] = ()  # the size of each
    ranks: tuple[int, ...] = ()  # this process's place along each

    def then(self, count: int, rank: int) -> "Cuts":
        return Cuts((*self.counts, count), (*self.ranks, rank))

    def own(self, size: int) -> Extent:
        """This process's part of a dim of `size`."""
        extent = Extent(0, size)
        for count, rank in zip(self.counts, self.ranks, strict=True):
            extent = _chunk(extent, count, rank)
        return extent

    def lengths(self, size: int) -> list[int]:
        """The length of every process's part."""
        extents = [Extent(0, size)]
        for count in self.counts:
            extents = [_chunk(extent, count, rank) for extent in extents for rank in range(count)]
        return [extent.length for extent in extents]


def _chunk(whole: Extent, count: int, rank: int) -> Extent:
    """As in `torch.chunk`, so the last chunks may be short or empty."""
    step = (whole.length + count - 1) // count
    start, end = (min(index * step, whole.length) for index in (rank, rank + 1))
    return Extent(whole.start + start, end - start)
