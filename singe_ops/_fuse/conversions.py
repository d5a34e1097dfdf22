"""Refuses a number that does not fit the dtype it is converted to, as torch does."""

import math
from typing import Any

import torch

from singe_ops._fuse.arguments import number_type, plain_number
from singe_ops._fuse.errors import refuse
from singe_ops._fuse.numbers import Number
from singe_ops._program.graph import dtype_name


def require_fit(value: Any, dtype: torch.dtype) -> None:
    """A number argument is checked at each call. Anything but a number passes."""
    if dtype == torch.bool or dtype.is_complex or number_type(value) in (None, bool):
        return
    limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    # A negative integer may wrap around in an unsigned dtype.
    wraps = limits.min == 0 and number_type(value) is int
    bounds = -limits.max if wraps else limits.min, limits.max, dtype
    if isinstance(value, Number):
        value.host.check(_require_within, value.slot, value.host.constant(bounds))
    else:
        _require_within(plain_number(value), bounds)


def require_integer_fit(dtype: torch.dtype, *values: Any) -> None:
    """For an operand, which a float result takes at more than its own precision, or saturated."""
    for value in () if dtype.is_floating_point else values:
        require_fit(value, dtype)


def _require_within(value: Any, bounds: tuple[Any, Any, torch.dtype]) -> None:
    low, high, dtype = bounds
    if type(value) is complex and not value.imag:
        value = value.real
    if type(value) is complex or not (
        low <= value <= high or (dtype.is_floating_point and not math.isfinite(value))
    ):
        refuse(f"{value} cannot be converted to {dtype_name(dtype)} without overflow", RuntimeError)
