"""The bytes of the sweep's floor. Memory moves whole sectors, so no kernel can move fewer."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from benchmarks.harness.case import Case

SECTOR_BYTES = 32


class Sectors(NamedTuple):
    touched: int
    # Those of them in which some byte is not the tensor's.
    partial: int


def sector_bytes(case: Case) -> int:
    """Each sector that a case reads or writes, and a partly written one twice: it is read first."""
    read = sum(count_sectors(tensor).touched for tensor in case.inputs)
    written = sum(sum(count_sectors(tensor)) for tensor in case.outputs)
    return (read + written) * SECTOR_BYTES


def count_sectors(tensor: Tensor) -> Sectors:
    """Exact for any box of a dense tensor, however it is permuted or broadcast.

    Such a tensor is a box of smaller boxes that follow each other in memory, down to contiguous
    runs. Only where a box starts within a sector matters, so they are counted by that phase.
    """
    if tensor.numel() == 0:
        return Sectors(0, 0)
    run, dims = _runs(tensor)
    phases = Counter({int(tensor.storage_offset()) * tensor.element_size() % SECTOR_BYTES: 1})
    shared = 0  # how often a box starts in the sector where the one before it ends
    for size, stride, gap in reversed(dims):
        outer, phases = phases, Counter()
        for start, boxes in outer.items():
            for step in range(min(size, SECTOR_BYTES)):
                phase = (start + step * stride) % SECTOR_BYTES
                count = boxes * len(range(step, size, SECTOR_BYTES))
                phases[phase] += count
                if phase > gap:
                    shared += count - boxes * (step == 0)

    touched, whole = -shared, 0
    for phase, count in phases.items():
        touched += count * ((phase + run - 1) // SECTOR_BYTES + 1)
        whole += count * max((phase + run) // SECTOR_BYTES - (phase > 0), 0)
    return Sectors(touched, touched - whole)


def _runs(tensor: Tensor) -> tuple[int, list[tuple[int, int, int]]]:
    """The bytes of a run; and the size, stride and gap of each dim of runs, fastest first."""
    run = span = tensor.element_size()
    dims: list[tuple[int, int, int]] = []
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if step == 0 or size == 1:
            continue
        stride = step * tensor.element_size()
        if stride > span:
            dims.append((size, stride, stride - span))
        elif stride == run and not dims:
            run *= size
        else:
            raise ValueError(f"the rows of {tensor.shape}:{tensor.stride()} meet or interleave")
        span += (size - 1) * stride
    return run, dims
