"""The elementwise ops."""

import numpy as np
import torch

from tests.support import values
from tests.support.dtypes import (
    COMPLEX,
    EVERY,
    FLOAT8,
    FLOATS,
    INTEGERS,
    INTEGRAL,
    NUMERIC,
    REAL,
    common_dtype,
    is_integral,
)
from tests.support.layouts import (
    channels_last,
    expanded,
    gapped,
    misaligned,
    stepped,
    transposed,
)
from tests.support.tensors import bytes_of, from_bytes, with_strides
from tests.table import arithmetic
from tests.table.arithmetic import as_tensor, by_numpy, laid_out_after
from tests.table.op import Op, Sample


class Binary:
    """A sampler whose right operands come from the domain `second`."""

    def __init__(self, second=None, **options):
        self.second, self.options = second, options

    def __call__(self, make):
        def right(*args, **kwargs):
            return make(*args, **kwargs, domain=self.second)

        def sample(a, b):
            return Sample(a, b, **self.options)

        yield sample(make((3, 7)), right((3, 7)))  # whole packs and a tail, for most dtypes
        yield sample(make((3, 7)), make.number())
        yield sample(make.number(), right((3, 7), transposed))
        yield sample(make((2, 1, 4)), right((3, 1)))
        yield sample(make((3, 5), transposed), right((3, 5)))  # the first decides the strides
        yield sample(make((3, 5), expanded), right((3, 5), transposed))  # unless it has no say
        yield sample(make((19,), misaligned), right((19,), stepped))
        yield sample(make((2, 3, 2, 2), channels_last), right((3, 1, 1)))
        yield sample(make((3, 5), gapped), right(()))
        yield sample(make(()), right(()))
        yield sample(make((0, 3)), right((1, 3)))
        other = torch.uint8 if make.dtype == torch.uint64 else torch.int8  # else it is float64
        yield sample(make((3, 5)), right((5,), dtype=other))


def scaled(make):
    alpha = make.number()
    yield Sample(make((3, 7)), make((3, 7)), alpha=alpha)
    yield Sample(make((3, 5), transposed), make((5,)), alpha=alpha)
    yield Sample(make((3, 5)), make.number(), alpha=alpha)
    yield Sample(make.number(), make((3, 5), gapped), alpha=alpha)


def three_tensors(make):
    yield Sample(make((3, 7)), make((3, 7)), make((3, 7)))
    yield Sample(make((2, 1, 4)), make((3, 1)), make((4,), misaligned))
    yield Sample(make((5,)), make((3, 5), transposed), make((3, 5), gapped))
    yield Sample(make((3, 5), stepped), make((3, 5)), make(()))
    yield Sample(make(()), make(()), make(()))
    yield Sample(make((0, 3)), make((3,)), make((1, 1)))


def fma_samples(make):
    yield from three_tensors(make)
    for numbers in range(1, 7):  # each way for one or two operands to be numbers
        yield Sample(*(make.number() if numbers >> n & 1 else make((2, 3)) for n in range(3)))


def lerp_samples(make):
    yield from three_tensors(make)
    for weight in (0.25, 0.75, -2):  # from either end, and beyond one
        yield Sample(make((3, 5)), make((5,)), weight)


def clamp_samples(make):
    yield from three_tensors(make)  # where the bounds cross, the upper one wins
    low, high = (10, 50) if is_integral(make.dtype) else (-1.3, 2.1)
    yield Sample(make((3, 7)), low, high)
    yield Sample(make((3, 7)), high, low)
    yield Sample(make((3, 5), transposed), min=low)
    yield Sample(make((3, 5), gapped), max=high)
    yield Sample(make((3, 5)), None, make((5,)))
    yield Sample(make((3, 5)), make((3, 1)))
    yield Sample(make((3, 5)), make((5,)), high)
    yield Sample(make((3, 5)), low, make((5,)))
    yield Sample(make((3, 5)), 0.5, 20.5)  # promotes integers


def clamp(x, min=None, max=None):
    if min is None or max is None:
        return by_numpy(np.minimum)(x, max) if min is None else by_numpy(np.maximum)(x, min)
    return by_numpy(lambda x, low, high: np.minimum(np.maximum(x, low), high))(x, min, max)


def where_samples(make):
    yield Sample(make.mask((3, 7)), make((3, 7)), make((3, 7)))
    yield Sample(make.mask((2, 1, 4)), make((3, 1)), make((4,), misaligned))
    yield Sample(make.mask((3, 5), transposed), make((3, 5)), make((3, 5), gapped))
    yield Sample(make.mask((3, 5), dtype=torch.float16), make((3, 5), stepped), make(()))
    yield Sample(make.mask((5,), dtype=torch.int64), make((3, 5), transposed), make((5,)))
    yield Sample(make.mask(()), make(()), make(()))
    yield Sample(make.mask((0, 3)), make((3,)), make((1, 1)))
    yield Sample(make.mask((3, 5)), make((3, 5)), make.number())
    yield Sample(make.mask((3, 5)), make.number(), make((5,)))
    yield Sample(make.mask((3, 5)), make.number(), 0)
    if make.dtype not in FLOAT8:  # which promote with nothing
        yield Sample(make.mask((3, 5)), make((3, 5)), make((5,), dtype=torch.int8))


def selected(condition, a, b, dtype):
    a, b = (bytes_of(as_tensor(x).to(dtype)) for x in (a, b))
    return from_bytes(torch.where(condition.bool().unsqueeze(-1), a, b), dtype)


def where(cond, a, b):
    return laid_out_after(selected(cond, a, b, common_dtype(a, b)), (cond, a, b))


def masked_fill_in_place_samples(make):
    value = make.number()
    yield Sample(make((3, 7)), make.mask((3, 7)), value)
    yield Sample(make((2, 2, 3, 4)), make.mask((2, 1, 1, 4)), value)  # a padding mask
    yield Sample(make((3, 5), transposed), make.mask((3, 1)), value)
    yield Sample(make((3, 5), gapped), make.mask((3, 5), transposed, torch.uint8), value)
    yield Sample(make((3, 5), stepped), make.mask((5,)), make(()))
    yield Sample(make((3, 5)), make.mask((3, 5)), make.mask((), dtype=torch.int64))
    yield Sample(make(()), torch.tensor(True), value)
    yield Sample(make((0, 3)), make.mask((3,)), value)


def masked_fill_samples(make):
    yield from masked_fill_in_place_samples(make)
    yield Sample(make((1, 4)), make.mask((3, 4)), make.number())  # the mask grows the result
    yield Sample(make((3, 4), expanded), make.mask((3, 4)), make(()))


def masked_fill(x, mask, value):
    return selected(mask, value, x, x.dtype)


def masked_fill_(x, mask, value):
    return x.copy_(masked_fill(x, mask, value))


def cast_samples(make):
    yield Sample(make((3, 7)), torch.complex128 if make.dtype.is_complex else torch.float64)
    yield Sample(make((3, 5), transposed), make.dtype)  # still a copy
    yield Sample(make((2, 3, 2, 2), channels_last), torch.complex64)
    yield Sample(make.mask((3, 5), stepped, make.dtype), dtype=torch.bool)
    yield Sample(make((3, 5), expanded), make.dtype)
    yield Sample(make(()), torch.complex64)
    yield Sample(make((0, 3)), torch.bool)


def cast(x, dtype):
    return with_strides(x.to(dtype), torch.empty_like(x).stride())


def binary_op(name, function, dtypes, second=None, *, how=None, **fields):
    return Op(name, Binary(second), by_numpy(function, **how or {}), dtypes, **fields)


def division(mode, function, dtypes, **how):
    reference = by_numpy(lambda a, b, rounding_mode: function(a, b), precise_numbers=True, **how)
    return Op("div", Binary(values.nonzero, rounding_mode=mode), reference, dtypes, mode or "")


def comparison(name, function):
    return binary_op(name, function, REAL, domain=values.few, differentiable=False)


def bitwise(name, function, dtypes, second=None):
    return binary_op(name, function, dtypes, second, differentiable=False)


PRECISE = {"precise_numbers": True}
FLOATING = {"floating": True}
# Products of ordinary values reach 16, and may cancel.
CANCELS = {"ulps": 2, "scale": 16}

OPS = (
    binary_op("add", arithmetic.add, REAL + COMPLEX, how=PRECISE),
    binary_op("sub", arithmetic.sub, NUMERIC, how=PRECISE),
    Op("add", scaled, by_numpy(arithmetic.add, **PRECISE), REAL, "alpha", **CANCELS),
    Op("sub", scaled, by_numpy(arithmetic.sub, **PRECISE), NUMERIC, "alpha", **CANCELS),
    binary_op("mul", np.multiply, REAL, how=PRECISE),
    division(None, np.divide, REAL, floating=True),
    division("trunc", arithmetic.div_trunc, NUMERIC, in_float64=False),
    division("floor", np.floor_divide, NUMERIC, in_float64=False),
    binary_op("fmod", np.fmod, NUMERIC, values.nonzero),
    binary_op("remainder", arithmetic.remainder, NUMERIC, values.nonzero),
    binary_op("modulo", arithmetic.remainder, NUMERIC, values.nonzero),
    binary_op("pow", arithmetic.power, NUMERIC, domain=values.positive, ulps=4),
    binary_op("hypot", np.hypot, FLOATS, ulps=3),
    binary_op("atan2", np.arctan2, REAL, how=FLOATING, ulps=3),
    binary_op("logaddexp", np.logaddexp, FLOATS, ulps=3, scale=1),
    binary_op("xlogy", arithmetic.xlogy, REAL, values.positive, how=FLOATING, ulps=3),
    binary_op("copysign", np.copysign, REAL, how=FLOATING),
    binary_op("maximum", np.maximum, REAL),
    binary_op("minimum", np.minimum, REAL),
    binary_op(
        "squared_difference",
        lambda a, b: np.square(a - b),
        NUMERIC,
        how={"in_float64": False, "in_torch": False, **PRECISE},
    ),
    Op("fma", fma_samples, by_numpy(arithmetic.fma, in_torch=False, **PRECISE), REAL, ulps=1),
    Op(
        "lerp",
        lerp_samples,
        by_numpy(arithmetic.lerp, in_float64=False, **PRECISE),
        FLOATS,
        **CANCELS,
    ),
    Op("clamp", clamp_samples, clamp, NUMERIC),
    comparison("eq", np.equal),
    comparison("ne", np.not_equal),
    comparison("lt", np.less),
    comparison("le", np.less_equal),
    comparison("gt", np.greater),
    comparison("ge", np.greater_equal),
    bitwise("bitwise_and", np.bitwise_and, INTEGRAL),
    bitwise("bitwise_or", np.bitwise_or, INTEGRAL),
    bitwise("bitwise_xor", np.bitwise_xor, INTEGRAL),
    bitwise("bitwise_left_shift", np.left_shift, INTEGERS, values.positive),
    bitwise("bitwise_right_shift", np.right_shift, INTEGERS, values.positive),
    Op("where", where_samples, where, EVERY),
    Op("masked_fill", masked_fill_samples, masked_fill, EVERY),
    Op("masked_fill_", masked_fill_in_place_samples, masked_fill_, EVERY, updates=(0,)),
    Op("cast", cast_samples, cast, EVERY),
)
