"""References for elementwise ops: values from NumPy in float64, and strides from torch."""

import ctypes

import numpy as np
import torch

from tests.support.dtypes import common_dtype, computed_in, is_integral, widest
from tests.support.tensors import with_strides

_c_fma = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL("libm.so.6")))


def by_numpy(function, *, floating=False, precise_numbers=False, in_float64=True, in_torch=True):
    """Makes a reference of a function of arrays.

    floating: integers become the default float.
    precise_numbers: beside halves, a number or a 0-d tensor is rounded only to float32.
    in_float64: False for an op that is defined by its steps, which round or overflow on the way.
    in_torch: False for an op that torch lacks, whose result is contiguous.
    """

    def reference(*operands, **options):
        dtype = common_dtype(*operands)
        if floating and is_integral(dtype):
            dtype = torch.get_default_dtype()
        working = widest(dtype) if in_float64 else computed_in(dtype)

        def array(operand):
            tensor = as_tensor(operand)
            entered = computed_in(dtype) if precise_numbers and tensor.dim() == 0 else dtype
            return tensor.to(entered).to(working).numpy()

        with np.errstate(all="ignore"):
            result = torch.tensor(np.asarray(function(*map(array, operands), **options)))
        if result.dtype != torch.bool:
            result = result.to(computed_in(dtype)).to(dtype)
        return laid_out_after(result, operands) if in_torch else result.contiguous()

    return reference


def as_tensor(operand):
    """A number as a 0-d tensor that holds it exactly."""
    return operand if torch.is_tensor(operand) else torch.tensor(np.asarray(operand))


def laid_out_after(result, operands):
    """`result`, with the strides that torch gives an elementwise op of these operands."""
    stand_ins = [torch.empty_strided(x.shape, x.stride()) for x in map(as_tensor, operands)]
    model = {1: torch.neg, 2: torch.add, 3: torch.addcmul}[len(stand_ins)](*stand_ins)
    return with_strides(result, model.stride())


def add(a, b, alpha=1):
    return a + b if alpha == 1 else a + np.asarray(alpha).astype(b.dtype) * b


def sub(a, b, alpha=1):
    return a - np.asarray(alpha).astype(b.dtype) * b


def div_trunc(a, b):
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def remainder(a, b):
    """As NumPy's, but a zero has the sign of the dividend, as in torch."""
    rest = np.remainder(a, b)
    return np.where(rest == 0, np.fmod(a, b), rest)


def power(a, b):
    """A negative power of an integer truncates to 0, unless the integer is 1 or -1."""
    if a.dtype.kind == "f":
        # NumPy takes a lone exponent of 0.5 for a square root.
        return np.power(*map(np.array, np.broadcast_arrays(a, b)))
    of_unit = np.where(b % 2 == 1, a, 1) * (np.abs(a) == 1)
    return np.where(b < 0, of_unit, np.power(a, np.maximum(b, 0)))


def xlogy(a, b):
    return np.where((a == 0) & ~np.isnan(b), 0, a * np.log(b))


def fma(a, b, c):
    """NumPy has no such op, so floats go to the C library."""
    if a.dtype.kind != "f":
        return a * b + c
    return np.vectorize(_c_fma, [np.float64])(a, b, c).astype(a.dtype)


def lerp(a, b, weight):
    """From the nearer end, as torch does, which decides what an infinite end gives."""
    near_a = np.abs(weight) < 0.5
    return fma(np.where(near_a, weight, weight - 1), b - a, np.where(near_a, a, b))
