"""The table of ops. The `test_table_*.py` files run every row through every kind of test.

To add an op, add an `Op` to the file of its family: its samples, and a reference that does not use
singe. `test_table_coverage.py` fails until some sample reaches each of its overloads.
"""

import pytest

from tests.table import attention, elementwise, gathers, movement, programs, reductions, rows
from tests.table.op import Op, Sample

__all__ = ["OPS", "Op", "Sample", "each_op", "op_named"]

OPS = (*movement.OPS, *elementwise.OPS, *reductions.OPS, *attention.OPS, *programs.OPS)
OPS += (*gathers.OPS, *rows.OPS)


def op_named(label):
    return {op.label: op for op in OPS}[label]


def each_op(condition=lambda op: True):
    """Parametrises `op` over the rows that meet a condition."""
    return pytest.mark.parametrize("op", [op for op in OPS if condition(op)], ids=str)
