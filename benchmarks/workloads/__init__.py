"""The named workloads: shapes taken from real models, each with speed targets."""

import fnmatch
from collections.abc import Sequence

from benchmarks.workloads import attention, general
from benchmarks.workloads.table import Large, Small, Workload

__all__ = ["WORKLOADS", "Large", "Small", "Workload", "select"]

WORKLOADS = {workload.name: workload for workload in (*general.WORKLOADS, *attention.WORKLOADS)}


def select(patterns: Sequence[str]) -> list[Workload]:
    """The workloads that match any of the shell-style patterns, or all if none is given."""
    names: set[str] = set()
    for pattern in patterns or ["*"]:
        matches = fnmatch.filter(WORKLOADS, pattern)
        if not matches:
            raise LookupError(f"no workload matches {pattern!r}; there are {', '.join(WORKLOADS)}")
        names.update(matches)
    return [workload for name, workload in WORKLOADS.items() if name in names]
