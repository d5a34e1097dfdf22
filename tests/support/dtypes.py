"""Families of dtypes, and the rules of promotion stated apart from the library's own."""

import functools

import numpy as np
import torch

SIGNED = (torch.int32, torch.int8, torch.int16, torch.int64)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch has little arithmetic for these
INTEGERS = (*SIGNED, torch.uint8, *WIDE_UNSIGNED)
INTEGRAL = (*INTEGERS, torch.bool)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)
NUMERIC = (*FLOATS, *INTEGERS)
REAL = (*NUMERIC, torch.bool)
COMPLEX = (torch.complex64, torch.complex128, torch.complex32)
FLOAT8 = (
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
)
EVERY = (*REAL, *COMPLEX, *FLOAT8)
ONE_OF_EACH_SIZE = (torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def is_integral(dtype):
    return dtype in INTEGRAL


def computed_in(dtype):
    """The dtype that arithmetic on `dtype` runs in."""
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype in HALVES + FLOAT8 else dtype


def widest(dtype):
    """The dtype that references compute in. Integers keep theirs, so that they wrap."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def promote(a, b):
    """torch's promotion, and NumPy's for the pairs of integers that torch refuses."""
    if is_integral(a) and is_integral(b) and (a in WIDE_UNSIGNED or b in WIDE_UNSIGNED):
        return getattr(torch, np.promote_types(name_of(a), name_of(b)).name)
    if a in WIDE_UNSIGNED or b in WIDE_UNSIGNED:
        return b if a in WIDE_UNSIGNED else a
    return torch.promote_types(a, b)


def common_dtype(*operands):
    """Tensors decide. 0-d tensors, then numbers, count only if they are of a higher category."""
    tensors = [x for x in operands if torch.is_tensor(x)]
    classes = [
        [x.dtype for x in tensors if x.dim() > 0],
        [x.dtype for x in tensors if x.dim() == 0],
        [torch.result_type(x, x) for x in operands if not torch.is_tensor(x)],
    ]
    promoted = [functools.reduce(promote, dtypes) for dtypes in classes if dtypes]
    return functools.reduce(_promote_weakly, promoted)


def _promote_weakly(strong, weak):
    if _category(weak) <= _category(strong):
        return strong
    return strong.to_complex() if strong.is_floating_point else weak


def _category(dtype):
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)
