"""Calls whose layouts are chosen to reach each path through the kernels."""

from tests.paths import attention, gather, march, reduce, stream, tile
from tests.paths.path import Path

__all__ = ["PATHS", "Path"]

PATHS = (*stream.PATHS, *tile.PATHS, *march.PATHS, *reduce.PATHS, *attention.PATHS, *gather.PATHS)
