"""Domains to draw inputs from. Each returns `count` elements of a dtype, on the CPU."""

import torch

from tests.support.dtypes import is_integral


def between(low, high, count, generator):
    return torch.empty(count, dtype=torch.float64).uniform_(low, high, generator=generator)


def _signed(magnitudes, dtype, generator):
    if dtype == torch.float8_e8m0fnu or not dtype.is_signed:
        return magnitudes.to(dtype)
    signs = between(-1, 1, len(magnitudes), generator).sign()
    if dtype.is_complex:
        return torch.complex(magnitudes * signs, magnitudes.flip(0)).to(dtype)
    return (magnitudes * signs).to(dtype)


def nonzero(count, dtype, generator):
    """Of both signs and away from zero, so that they can divide."""
    low, high = (1, 120) if is_integral(dtype) else (0.25, 4)
    return _signed(between(low, high, count, generator), dtype, generator)


def ordinary(count, dtype, generator):
    return (few if dtype == torch.bool else nonzero)(count, dtype, generator)


def positive(count, dtype, generator):
    low, high = (1, 8) if is_integral(dtype) else (0.25, 4)
    return between(low, high, count, generator).to(dtype)


def near_one(count, dtype, generator):
    """Factors whose product stays in range, or for integers never collects enough twos to be 0."""
    if is_integral(dtype):
        return _signed(between(0, 3, count, generator).floor() * 2 + 1, dtype, generator)
    return _signed(between(-0.125, 0.125, count, generator).exp(), dtype, generator)


def few(count, dtype, generator):
    """0, 1 and 2, so that ties are common and a third are false."""
    return between(0, 3, count, generator).floor().to(dtype)


def mostly(common, rare, one_in):
    def domain(count, dtype, generator):
        return torch.where(between(0, one_in, count, generator) < 1, rare, common).to(dtype)

    return domain


def with_nans(inner):
    def domain(count, dtype, generator):
        values = inner(count, dtype, generator)
        if not dtype.is_floating_point:
            return values
        return values.double().masked_fill(between(0, 5, count, generator) < 1, torch.nan).to(dtype)

    return domain


def any_bits(count, dtype, generator):
    """Every pattern, signalling NaNs too, which only a bit-exact copy preserves."""
    high = 2 if dtype == torch.bool else 256
    raw = torch.randint(high, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype) if count else torch.empty(0, dtype=dtype)


def special(dtype):
    """The values of a real dtype at which arithmetic tends to go wrong."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if is_integral(dtype):
        info = torch.iinfo(dtype)
        shifts = [info.bits - 1, info.bits, info.bits + 1, 32, 33, 64]
        values = {0, 1, 2, 3, 7, -1, -2, -7, *shifts, info.max // 2 + 1, info.max - 1, info.max}
        values |= {info.min, info.min + 1}
        return torch.tensor(sorted(v for v in values if v >= info.min), dtype=dtype)
    info = torch.finfo(dtype)
    subnormals = [info.tiny * info.eps, info.tiny / 2]
    huge = [1 / info.eps + 1, info.max**0.5 * 2, info.max, torch.inf]
    magnitudes = [0, *subnormals, info.tiny, 0.1, 0.5, 1, 1 + info.eps, 2, 2.5, 3, 20, 100, *huge]
    values = torch.tensor(magnitudes, dtype=torch.float64)
    return torch.cat([values, -values, torch.tensor([torch.nan])]).to(dtype)
