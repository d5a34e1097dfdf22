"""A smaller version of a workload's case, with the same layouts."""

import math
from collections.abc import Mapping
from fractions import Fraction

from torch import Tensor

from benchmarks.harness import ops
from benchmarks.harness.case import Case, map_tensors, meta, tensors_in


def shrink(case: Case, max_bytes: int) -> Case:
    """Halves extents until the case moves at most `max_bytes`. Equal extents stay equal.

    Rows keep their length while anything else can give way, as they do when a batch gets smaller.
    """
    tensors = tensors_in(case.args)
    row_lengths = {tensor.shape[-1] for tensor in tensors}
    extents = {extent: extent for tensor in tensors for extent in tensor.shape}
    smaller = case
    while smaller.nbytes > max_bytes:
        halvable = [old for old, new in extents.items() if _halved(new) < new]
        chosen = max(halvable, key=lambda old: (old not in row_lengths, extents[old]))
        extents[chosen] = _halved(extents[chosen])
        smaller = _with_extents(case, extents)
    return smaller


def _halved(extent: int) -> int:
    """An odd extent stays odd, and a dim stays a dim."""
    return extent if extent <= 3 else extent // 2 | extent % 2


def _with_extents(case: Case, extents: Mapping[int, int]) -> Case:
    args = map_tensors(lambda tensor: _resized(tensor, extents), case.args)
    if case.op is ops.SLICE:
        x, starts, sizes = args
        args = (x, starts, [extents.get(size, size) for size in sizes])
    return case.op.on(*args)


def _resized(tensor: Tensor, extents: Mapping[int, int]) -> Tensor:
    """Keeps the order of the dims in memory, their gaps and their broadcasts."""
    sizes, strides = [extents[size] for size in tensor.shape], list(tensor.stride())
    scale = Fraction(1)
    for dim in sorted(range(tensor.dim()), key=lambda dim: (strides[dim], tensor.shape[dim])):
        if strides[dim]:
            strides[dim] = math.ceil(strides[dim] * scale)
            scale *= Fraction(sizes[dim], tensor.shape[dim])
    length = max(size * stride for size, stride in zip(sizes, strides, strict=True))
    return meta(tensor.dtype, length).as_strided(sizes, strides)
