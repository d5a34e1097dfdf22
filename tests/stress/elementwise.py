"""Random samples of the elementwise ops."""

import functools
import itertools

import torch

from tests.stress import domains, gathers
from tests.support import values
from tests.support.dtypes import EVERY, REAL, common_dtype
from tests.table import Sample, elementwise, programs


def operand_dtypes(draw, count):
    """Dtypes that the op takes, and whose promotions it takes."""
    if draw.dtype not in REAL:
        return [draw.dtype] * count
    real = [dtype for dtype in draw.op.dtypes if dtype in REAL]
    dtypes = [draw.other_dtype(real) for _ in range(count)]
    pairs = itertools.combinations([torch.empty(1, dtype=dtype) for dtype in dtypes], 2)
    return dtypes if all(common_dtype(*pair) in real for pair in pairs) else [draw.dtype] * count


def operands(draw, shape, domains_, may_be_numbers=()):
    """One is a tensor of `shape`. The others broadcast to it, or are numbers where they may be."""
    count = len(domains_)
    leader = draw.form.choice([0, draw.form.randrange(count)])

    def operand(place, dtype, domain):
        if place == leader:
            return draw.tensor(shape, dtype, domain)
        if place in may_be_numbers and draw.form.chance(0.25):
            return domains.number(draw, draw.dtype, domain)
        return draw.tensor(draw.broadcastable(shape), dtype, domain)

    return list(map(operand, range(count), operand_dtypes(draw, count), domains_))


def any_shape(draw):
    return draw.shape(draw.rank())


def binary(draw):
    second = getattr(draw.op.sampler, "second", None)
    a, b = operands(draw, any_shape(draw), [None, second], may_be_numbers=(0, 1))
    if draw.op.name == "div":
        return Sample(a, b, rounding_mode=draw.op.variant or None)
    if draw.op.variant == "alpha":
        return Sample(a, b, alpha=domains.number(draw, common_dtype(a, b), values.positive))
    return Sample(a, b)


def ternary(draw, may_be_numbers):
    return Sample(*operands(draw, any_shape(draw), [None] * 3, may_be_numbers))


def clamp(draw):
    x, *bounds = ternary(draw, may_be_numbers=(1, 2)).args
    if draw.form.chance(0.3):
        bounds[draw.form.randrange(2)] = None
    return Sample(x, *bounds)


def mask(draw, shape, *others):
    dtype = draw.form.choice([torch.bool, draw.form.choice([torch.bool, *others])])
    return draw.tensor(draw.broadcastable(shape), dtype, values.few)


def where(draw):
    shape = any_shape(draw)
    return Sample(mask(draw, shape, *REAL), *operands(draw, shape, [None, None], (0, 1)))


def masked_fill(draw):
    shape = any_shape(draw)
    make, sizes = (
        (draw.updated, shape) if draw.op.updates else (draw.tensor, draw.broadcastable(shape))
    )
    x = make(sizes, domain=values.any_bits)
    value = draw.tensor(()) if draw.form.chance(0.3) else domains.number(draw, draw.dtype)
    return Sample(x, mask(draw, shape, torch.uint8), value)


def cast(draw):
    target = draw.form.choice(EVERY)
    domain = domains.convertible(draw.dtype, target)
    return Sample(draw.tensor(any_shape(draw), domain=domain), target)


def gated(draw):
    options = [draw.op.variant] if draw.op.variant else []
    return Sample(*operands(draw, any_shape(draw), [None, None]), *options)


def fused(draw):
    if draw.op.variant == "gather":
        return gathers.fused(draw)
    shape = any_shape(draw)
    updated = [[draw.updated(shape)]] if draw.op.updates else []
    tensors = draw.form.shuffled([draw.tensor(shape), draw.tensor(draw.broadcastable(shape))])
    number = domains.number(draw, draw.dtype)
    return Sample(programs.program(draw.dtype), *updated, tensors, [number])


def each(names, sampler, **options):
    return dict.fromkeys(names.split(), functools.partial(sampler, **options))


SAMPLERS = {
    **{op.name: binary for op in elementwise.OPS if isinstance(op.sampler, elementwise.Binary)},
    **each("fma", ternary, may_be_numbers=(0, 1, 2)),
    **each("lerp", ternary, may_be_numbers=(2,)),
    **each("masked_fill masked_fill_", masked_fill),
    **each("swiglu geglu", gated),
    **each("fused fused_", fused),
    "clamp": clamp,
    "where": where,
    "cast": cast,
}
