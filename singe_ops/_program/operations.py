"""The rows of csrc/program/operation_table.h."""

from typing import NamedTuple

import torch

import singe_ops._native  # noqa: F401 (registers the ops)
from singe_ops._unobserved import unobserved


class Operation(NamedTuple):
    name: str
    arity: int
    reduces: bool
    gathers: bool
    precise_numbers: bool  # beside halves, it takes a wider number or 0-d tensor unrounded
    linear: list[list[int]]  # the sets of arguments in which it is, while the others stand still
    autocast: str  # the overload of ATen whose rule it follows, if any
    is_op: bool


OPERATIONS = {row["name"]: Operation(**row) for row in unobserved(torch.ops._singe.operations)}
