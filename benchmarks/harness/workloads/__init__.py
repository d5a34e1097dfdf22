"""The named workloads: shapes taken from real models, each with speed targets."""

from benchmarks.harness.workloads import attention, general
from benchmarks.harness.workloads.table import Large, Small, Workload

__all__ = ["WORKLOADS", "Large", "Small", "Workload"]

WORKLOADS = {workload.name: workload for workload in (*general.WORKLOADS, *attention.WORKLOADS)}
