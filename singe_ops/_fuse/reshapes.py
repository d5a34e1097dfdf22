"""Says a reshape as a view of a few adjacent dims, which can move through a broadcast."""

import math
from collections.abc import Sequence
from typing import Any

from singe_ops._fuse.shapes import are_equal, example, inferred


def simplified(old: Sequence[Any], sizes: list[Any]) -> list[tuple[Any, ...]] | None:
    """The kinds and parameters of views that give shape `old` these `sizes`, if there are any."""
    new = inferred(sizes, math.prod(old))
    short, long = sorted((list(old), new), key=len)
    count = len(long) - len(short) + 1
    for dim in range(len(short)):
        parts = long[dim : dim + count]
        merged = [*long[:dim], math.prod(parts), *long[dim + count :]]
        if list(map(example, merged)) != list(map(example, short)):
            continue
        if not are_equal(merged, short) or not all(size >= 0 for size in parts):
            return None
        ones = [dim + at for at, size in enumerate(parts) if type(size) is int and size == 1]
        ones = ones[: count - 1]
        if len(new) < len(old):
            is_squeeze = len(ones) == count - 1
            return [("squeeze", *ones) if is_squeeze else ("flatten", dim, dim + count - 1)]
        if len(ones) == count - 1:
            return [("unsqueeze", one) for one in ones]
        return [("unflatten", dim, *parts)]
    return None
