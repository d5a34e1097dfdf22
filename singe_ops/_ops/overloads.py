"""Finds the overload of an op, from the kinds of its operands.

Calling `torch.ops.singe.NAME` itself would do, but it tries each overload in turn and pays for a
C++ exception at every miss.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import singe_ops._native  # noqa: F401 (registers the ops)

Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Tensor | Number
# An overload's `_op`: the same call without a Python frame of 0.3 µs, which Dynamo cannot trace.
# The ops of a decode step keep theirs at hand, and so save a helper's frame as well.
Direct: TypeAlias = Callable[..., Tensor]

ops: Any = torch.ops.singe


def call(op: Any, out: Tensor | None, *args: Any) -> Tensor:
    """Calls an op's default overload, or the one that writes to `out`."""
    result: Tensor
    if out is None and not is_dynamo_compiling():
        result = op.default._op(*args)
    else:
        result = call_overload(op, "default", out, *args)
    return result


def call_overload(op: Any, name: str, out: Tensor | None, *args: Any, **options: Any) -> Tensor:
    """Calls the overload `name` of an op, or the one that writes to `out`."""
    if out is not None:
        name = "out" if name == "default" else f"{name}_out"
        options["out"] = out
    overload = getattr(op, name)
    result: Tensor = (overload if is_dynamo_compiling() else overload._op)(*args, **options)
    return result


def call_binary(op: Any, out: Tensor | None, a: Operand, b: Operand, **options: Any) -> Tensor:
    """Calls an op of two operands, either of which may be a number."""
    if is_dynamo_compiling():
        if op is not ops.pow:  # a number is another exponent than a tensor
            a, b = _unless_changing(a, b), _unless_changing(b, a)
    elif out is None and not options and isinstance(a, Tensor):
        result: Tensor = (op.default if isinstance(b, Tensor) else op.Tensor_Scalar)._op(a, b)
        return result
    return call_overload(op, overload_for(op, a, b), out, a, b, **options)


def _unless_changing(operand: Operand, other: Operand) -> Operand:
    """A float that changes from call to call becomes a 0-d tensor which promotes as it would."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if not isinstance(operand, float) or has_static_value(operand) or not isinstance(other, Tensor):
        return operand
    if not other.is_floating_point() and not other.is_complex():
        return symbolic_tensor(operand).to(torch.get_default_dtype())
    if other.dim() > 0:
        return symbolic_tensor(operand)
    # Of two 0-d tensors the wider wins, and a half is too narrow for the number.
    if other.dtype in (torch.float32, torch.float64):
        return symbolic_tensor(operand).to(other.dtype)
    return operand


def symbolic_tensor(number: float) -> Tensor:
    """A symbolic number as a 0-d tensor on the host.

    torch.compile fixes the value of any float that reaches a custom op, and compiles for each. It
    keeps one symbolic only if all that is done with it is tensor arithmetic.
    """
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def kinds_of(*operands: Operand) -> str:
    """The name of the overload that takes these operands, such as `Tensor_Scalar`."""
    kinds = ["Tensor" if isinstance(operand, Tensor) else "Scalar" for operand in operands]
    return "_".join(kinds) if "Scalar" in kinds else "default"


def overload_for(op: Any, *operands: Operand) -> str:
    """As `kinds_of`, for an op that needs a tensor among its operands."""
    name = kinds_of(*operands)
    if name.startswith("Scalar") and "Tensor" not in name:
        given = ", ".join(type(operand).__name__ for operand in operands)
        raise TypeError(f"singe::{op.__name__}: expected at least one tensor, but got {given}")
    return name
