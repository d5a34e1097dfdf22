"""Elementwise ops. They broadcast and promote as torch does, and half types round once."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from singe_ops._ops.overloads import (
    Direct,
    Number,
    Operand,
    call,
    call_binary,
    call_overload,
    kinds_of,
    ops,
    overload_for,
)

__all__ = [
    "add",
    "atan2",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "cast",
    "clamp",
    "copysign",
    "div",
    "eq",
    "fma",
    "fmod",
    "ge",
    "gt",
    "hypot",
    "le",
    "lerp",
    "logaddexp",
    "lt",
    "masked_fill",
    "masked_fill_",
    "maximum",
    "minimum",
    "modulo",
    "mul",
    "ne",
    "pow",
    "remainder",
    "squared_difference",
    "sub",
    "where",
    "xlogy",
]

_masked_fill: Direct = ops.masked_fill.default._op


def add(a: Operand, b: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`a + alpha * b`, as `torch.add`."""
    if type(alpha) is int and alpha == 1:
        return call_binary(ops.add, out, a, b)
    return call_binary(ops.add, out, a, b, alpha=alpha)


def sub(a: Operand, b: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`a - alpha * b`, as `torch.sub`."""
    if type(alpha) is int and alpha == 1:
        return call_binary(ops.sub, out, a, b)
    return call_binary(ops.sub, out, a, b, alpha=alpha)


def mul(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a * b`."""
    return call_binary(ops.mul, out, a, b)


def div(
    a: Operand, b: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """`a / b`, as `torch.div`: exact, or rounded by `rounding_mode` "trunc" or "floor"."""
    if rounding_mode is None:
        return call_binary(ops.div, out, a, b)
    return call_binary(ops.div, out, a, b, rounding_mode=rounding_mode)


def pow(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a ** b`."""
    return call_binary(ops.pow, out, a, b)


def hypot(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`sqrt(a**2 + b**2)`, without overflow on the way."""
    return call_binary(ops.hypot, out, a, b)


def atan2(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point with ordinate `a` and abscissa `b`, in radians."""
    return call_binary(ops.atan2, out, a, b)


def logaddexp(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow on the way."""
    return call_binary(ops.logaddexp, out, a, b)


def xlogy(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a * log(b)`, and 0 where `a` is 0 and `b` is not NaN."""
    return call_binary(ops.xlogy, out, a, b)


def copysign(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """The magnitude of `a` with the sign of `b`, in which -0.0 counts as negative."""
    return call_binary(ops.copysign, out, a, b)


def maximum(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """The larger of `a` and `b`, or NaN if either is."""
    return call_binary(ops.maximum, out, a, b)


def minimum(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """The smaller of `a` and `b`, or NaN if either is."""
    return call_binary(ops.minimum, out, a, b)


def fmod(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """The remainder of truncated division, which has the sign of `a`."""
    return call_binary(ops.fmod, out, a, b)


def remainder(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """The remainder of floored division, which has the sign of `b`, as Python's `%`."""
    return call_binary(ops.remainder, out, a, b)


def modulo(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """Another name for `remainder`."""
    return call_binary(ops.modulo, out, a, b)


def squared_difference(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`(a - b) ** 2`."""
    return call_binary(ops.squared_difference, out, a, b)


def fma(a: Operand, b: Operand, c: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a * b + c`, rounded once."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and isinstance(c, Tensor):
        return call(ops.fma, out, a, b, c)
    return call_overload(ops.fma, overload_for(ops.fma, a, b, c), out, a, b, c)


def lerp(a: Tensor, b: Tensor, weight: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a + weight * (b - a)`, as `torch.lerp`."""
    if isinstance(weight, Tensor):
        return call(ops.lerp, out, a, b, weight)
    return call_overload(ops.lerp, "Tensor_Tensor_Scalar", out, a, b, weight)


def clamp(
    x: Tensor, min: Operand | None = None, max: Operand | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Limits `x` to `[min, max]`, as `torch.clamp`. Each bound is a tensor, a number or None."""
    if isinstance(min, Tensor):
        overload = "Tensor" if max is None or isinstance(max, Tensor) else "Tensor_Scalar"
    elif isinstance(max, Tensor):
        overload = "Tensor" if min is None else "Scalar_Tensor"
    else:
        return call(ops.clamp, out, x, min, max)
    return call_overload(ops.clamp, overload, out, x, min, max)


def eq(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a == b`, as bool. An `out` of another dtype receives 0 and 1."""
    return call_binary(ops.eq, out, a, b)


def ne(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a != b`, as bool. An `out` of another dtype receives 0 and 1."""
    return call_binary(ops.ne, out, a, b)


def lt(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a < b`, as bool. An `out` of another dtype receives 0 and 1."""
    return call_binary(ops.lt, out, a, b)


def le(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a <= b`, as bool. An `out` of another dtype receives 0 and 1."""
    return call_binary(ops.le, out, a, b)


def gt(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a > b`, as bool. An `out` of another dtype receives 0 and 1."""
    return call_binary(ops.gt, out, a, b)


def ge(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a >= b`, as bool. An `out` of another dtype receives 0 and 1."""
    return call_binary(ops.ge, out, a, b)


def bitwise_and(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a & b`, for integers and bools."""
    return call_binary(ops.bitwise_and, out, a, b)


def bitwise_or(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a | b`, for integers and bools."""
    return call_binary(ops.bitwise_or, out, a, b)


def bitwise_xor(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a ^ b`, for integers and bools."""
    return call_binary(ops.bitwise_xor, out, a, b)


def bitwise_left_shift(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a << b`. A negative or oversized shift gives 0."""
    return call_binary(ops.bitwise_left_shift, out, a, b)


def bitwise_right_shift(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a >> b`. A negative or oversized shift gives 0, or -1 for a negative `a`."""
    return call_binary(ops.bitwise_right_shift, out, a, b)


def where(cond: Tensor, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a` where `cond` is not zero, and `b` elsewhere. `cond` may have any dtype."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return call(ops.where, out, cond, a, b)
    return call_overload(ops.where, kinds_of(a, b), out, cond, a, b)


def masked_fill(x: Tensor, mask: Tensor, value: Operand, *, out: Tensor | None = None) -> Tensor:
    """A copy of `x` that has `value` where `mask` is set.

    `mask` is bool or uint8. `value` is a number or a 0-d tensor, which is read without a sync.
    """
    if out is None and type(value) is float and not is_dynamo_compiling():
        return _masked_fill(x, mask, value)
    overload = "Tensor" if isinstance(value, Tensor) else "default"
    return call_overload(ops.masked_fill, overload, out, x, mask, value)


def masked_fill_(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`masked_fill` in place. Returns `x`."""
    if isinstance(value, Tensor):
        return call_overload(ops.masked_fill_, "Tensor", None, x, mask, value)
    return call(ops.masked_fill_, None, x, mask, value)


def cast(x: Tensor, dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    """`x.to(dtype)`, always as a copy."""
    return call(ops.cast, out, x, dtype)
