"""The reductions. Their references flatten the reduced dims, and reduce by NumPy in float64."""

import math

import numpy as np
import torch

from tests.support import values
from tests.support.dtypes import (
    COMPLEX,
    FLOATS,
    NUMERIC,
    REAL,
    WIDE_UNSIGNED,
    computed_in,
    is_integral,
    widest,
)
from tests.support.layouts import channels_last, expanded, gapped, misaligned, stepped, transposed
from tests.table.op import Op, Sample


def one_dim_samples(make):
    yield Sample(make((3, 9)), 1)
    yield Sample(make((5, 6)), 0)
    yield Sample(make((3, 7)))
    yield Sample(make((3, 5), transposed))  # a position counts in logical order
    yield Sample(make((2, 3, 4), gapped), dim=-2, keepdim=True)
    yield Sample(make((2, 3, 2, 2), channels_last), 1)
    yield Sample(make((3, 5), stepped), None, True)
    yield Sample(make((3, 5), expanded), 1)
    yield Sample(make((19,), misaligned), -1)
    yield Sample(make((4, 1)), 1)  # nothing to combine
    yield Sample(make(()))
    yield Sample(make(()), -1, True)
    yield Sample(make((0, 3)), 1)  # no outputs


def many_dims_samples(make):
    yield from one_dim_samples(make)
    yield Sample(make((2, 3, 4)), (0, 2))
    yield Sample(make((2, 3, 2, 2), transposed), [-1, 1], keepdim=True)


def identity_samples(make):
    yield from many_dims_samples(make)
    yield Sample(make((3, 0)), 1)
    yield Sample(make((0, 3)))


def dtype_samples(make):
    yield from identity_samples(make)
    wide = torch.complex128 if make.dtype.is_complex else torch.float64
    yield Sample(make((3, 5)), 1, dtype=wide)
    if is_integral(make.dtype):
        yield Sample(make((3, 5)), 1, dtype=torch.int8)  # wraps
    elif make.dtype in FLOATS:
        yield Sample(make((3, 5)), 0, dtype=torch.bfloat16)  # rounds each element first


def norm_samples(order):
    def sampler(make):
        has_identity = 0 <= order < math.inf
        for sample in (identity_samples if has_identity else many_dims_samples)(make):
            x, *rest = sample.args
            yield Sample(x, order, *rest, **sample.kwargs)
        yield Sample(make((3, 5)), ord=order, dim=1, dtype=torch.float64)

    return sampler


def as_rows(x, dim, keepdim):
    """`x` in the shape of the result, with the elements of each output along one more dim."""
    named = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = sorted(d % x.dim() for d in named) if x.dim() else []
    kept = [d for d in range(x.dim()) if d not in dims]
    shape = [1 if d in dims else x.shape[d] for d in range(x.dim()) if keepdim or d in kept]
    return x.permute(kept + dims).reshape([*shape, math.prod(x.shape[d] for d in dims)])


def by_numpy(function, result_dtype=lambda dtype: dtype):
    """Makes a reference of a function that reduces the last axis of an array."""

    def reference(x, dim=None, keepdim=False, *, dtype=None):
        x = x.to(dtype or x.dtype)
        dtype = dtype or result_dtype(x.dtype)
        rows = as_rows(x.to(widest(x.dtype)), dim, keepdim).numpy()
        with np.errstate(all="ignore"):
            result = torch.tensor(np.asarray(function(rows, -1)))
        return result.to(computed_in(dtype)).to(dtype).contiguous()

    return reference


def widened(dtype):
    return torch.uint64 if dtype in WIDE_UNSIGNED else torch.int64 if is_integral(dtype) else dtype


def floating(dtype):
    return torch.get_default_dtype() if is_integral(dtype) else dtype


def truth(dtype):
    return torch.uint8 if dtype == torch.uint8 else torch.bool


def position(dtype):
    return torch.int64


def mean(rows, axis):
    return rows.sum(axis) / np.float64(rows.shape[axis])


def sum_square(rows, axis):
    wide = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(rows.dtype.kind, rows.dtype)
    return np.square(rows.astype(wide)).sum(axis)


def logsumexp(rows, axis):
    terms = rows.astype(np.longdouble)
    return np.logaddexp.reduce(terms, axis, initial=-np.inf).astype(np.float64)


def vector_norm(x, ord=2, *args, **kwargs):
    def norm(rows, axis):  # in long double, whose range holds the powers
        return np.linalg.norm(rows.astype(np.longdouble), ord, axis).astype(np.float64)

    return by_numpy(norm)(x, *args, **kwargs)


def norm_op(order):
    variant = str(order).replace("-", "minus_")
    return Op("vector_norm", norm_samples(order), vector_norm, FLOATS, variant, ulps=8)


def truth_op(name, function, domain):
    reference = by_numpy(function, truth)
    return Op(name, identity_samples, reference, REAL, domain=domain, differentiable=False)


def search_op(name, function):
    reference = by_numpy(function, position)
    return Op(name, one_dim_samples, reference, NUMERIC, domain=values.few, differentiable=False)


# The partial sums of a few dozen ordinary values reach about 16, and may cancel.
SUMS = {"ulps": 4, "scale": 16}

OPS = (
    Op("sum", dtype_samples, by_numpy(np.sum, widened), REAL + COMPLEX, **SUMS),
    Op("mean", dtype_samples, by_numpy(mean), FLOATS, ulps=4, scale=4),
    Op("prod", dtype_samples, by_numpy(np.prod, widened), REAL, domain=values.near_one, ulps=16),
    Op(
        "nansum",
        dtype_samples,
        by_numpy(np.nansum, widened),
        REAL,
        domain=values.with_nans(values.ordinary),
        **SUMS,
    ),
    Op(
        "nanprod",
        dtype_samples,
        by_numpy(np.nanprod, widened),
        REAL,
        domain=values.with_nans(values.near_one),
        ulps=16,
    ),
    Op("sum_square", dtype_samples, by_numpy(sum_square, widened), REAL, ulps=8),
    Op("amax", many_dims_samples, by_numpy(np.max), REAL),
    Op("amin", many_dims_samples, by_numpy(np.min), REAL),
    truth_op("all", np.all, values.mostly(2, 0, one_in=8)),
    truth_op("any", np.any, values.mostly(0, 2, one_in=8)),
    Op("logsumexp", identity_samples, by_numpy(logsumexp, floating), REAL, ulps=4, scale=4),
    search_op("argmax", np.argmax),
    search_op("argmin", np.argmin),
    *map(norm_op, (2, 1, 3, math.inf, -math.inf, 0, 2.5, -1.5)),
)
