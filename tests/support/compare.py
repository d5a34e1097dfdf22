"""Compares results, on any device, with expected CPU tensors."""

import contextlib

import torch

from tests.support.dtypes import computed_in, is_integral, widest
from tests.support.tensors import bytes_of, on_cpu


def assert_same_bits(actual, expected):
    actual, expected = _comparable(actual, expected)
    _assert_nowhere((bytes_of(actual) != bytes_of(expected)).any(-1), actual, expected)


def assert_within(actual, expected, ulps=0, scale=0):
    """Allows `ulps` of error in the dtype that is computed in, and then one rounding.

    A result that comes from cancellation has the error of its terms, whose size is `scale`. NaNs
    and infinities must match, and with no `ulps` so must every value.
    """
    actual, expected = _comparable(actual, expected)
    _assert_nowhere(mismatches(actual, expected, ulps, scale), actual, expected)


def mismatches(actual, expected, ulps=0, scale=0):
    dtype = expected.dtype
    if is_integral(dtype):
        return (bytes_of(actual) != bytes_of(expected)).any(-1)
    actual, expected = actual.to(widest(dtype)), expected.to(widest(dtype))
    if dtype.is_complex:
        actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
    stored, computed = torch.finfo(dtype), torch.finfo(computed_in(dtype))
    size = expected.abs().clamp(min=stored.tiny)
    allowed = ulps * computed.eps * (size + scale)
    if ulps and stored.eps > computed.eps:
        allowed += stored.eps * size
    close = ((actual - expected).abs() <= allowed) & expected.isfinite()
    wrong = ~(close | (actual == expected) | (actual.isnan() & expected.isnan()))
    return wrong.any(-1) if dtype.is_complex else wrong


def assert_same_strides(actual, expected):
    """Only strides that address something count: not those of size-1 dims or empty tensors."""
    assert _telling_strides(actual) == _telling_strides(expected), f"for shape {expected.shape}"


@contextlib.contextmanager
def about(subject):
    """Names the case of a loop in the report of any failure inside."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{subject}: {error}") from error


def _telling_strides(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride if size > 1 and tensor.numel() else None for size, stride in pairs]


def _comparable(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    return on_cpu(actual), on_cpu(expected)


def _assert_nowhere(wrong, actual, expected):
    if wrong.any():
        places = [tuple(index) for index in wrong.nonzero()[:5].tolist()]
        shown = [f"{at}: {actual[at].item()!r}, not {expected[at].item()!r}" for at in places]
        raise AssertionError(f"{int(wrong.sum())} of {wrong.numel()} differ; " + "; ".join(shown))
