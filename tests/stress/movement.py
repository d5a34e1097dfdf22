"""Random samples of the ops that move elements."""

import torch

from tests.stress import domains
from tests.stress.draw import near
from tests.support import values
from tests.support.dtypes import EVERY, FLOAT8, REAL
from tests.table import Sample
from tests.table.movement import PAD_MODES


def bits(draw, shape):
    return draw.tensor(shape, domain=values.any_bits)


def resized(shape, dim, size):
    return (*shape[:dim], size, *shape[dim + 1 :])


def concat(draw):
    rank = draw.rank(least=1)
    many = draw.elements[0] > 10_000 and draw.form.chance(0.3)  # some are more than a launch takes
    count = draw.form.choice((40, 600) if many else (1, 2, 2, 2, 3, 4, 7))
    dim, shape = draw.form.randrange(rank), draw.shape(rank, beside=count)
    mixed = draw.dtype in REAL and not many and draw.form.chance(0.25)

    def piece():
        extent = draw.form.choice([shape[dim], shape[dim], 2 * shape[dim], 0, 1, 3, 16])
        sizes = resized(shape, dim, min(extent, 2 * shape[dim]))
        if mixed:
            return draw.tensor(sizes, draw.other_dtype((torch.int8, torch.float32), odds=0.5))
        return bits(draw, sizes)

    return Sample([piece() for _ in range(count)], draw.dim(dim, rank))


def repeat_kv(draw):
    repeats = 1 if draw.form.chance(0.1) else draw.call.randint(2, 9)
    return Sample(bits(draw, draw.shape(4, beside=4)), repeats)


def materialize(draw):
    return Sample(bits(draw, draw.shape(draw.rank())))


def copy_(draw):
    shape, source = draw.shape(draw.rank()), draw.other_dtype(EVERY, odds=0.4)
    domain = domains.convertible(source, draw.dtype)
    return Sample(draw.updated(shape), draw.tensor(draw.broadcastable(shape), source, domain))


def permute(draw):
    rank = draw.rank()
    dims = [draw.dim(dim, rank) for dim in draw.form.shuffled(range(rank))]
    return Sample(bits(draw, draw.shape(rank)), dims)


def transpose(draw):
    rank = draw.rank(least=2)
    dims = [draw.dim(dim, rank) for dim in draw.form.sample(range(rank), 2)]
    return Sample(bits(draw, draw.shape(rank)), *dims)


def margin(draw, most):
    """Up to `most` elements, and often none."""
    grain = draw.form.choice((0, 0, 1, 1, 2, 4, 16))
    return grain and min(near(draw.call.randrange(24), grain), most)


def slice_(draw):
    sizes = draw.shape(draw.rank())
    cut = draw.form.sample(range(len(sizes)), min(len(sizes), 2))
    starts, shape = [0] * len(sizes), list(sizes)
    for dim in cut:
        starts[dim] = margin(draw, sizes[dim])
        shape[dim] += starts[dim] + margin(draw, sizes[dim])
    return Sample(bits(draw, shape), starts, sizes)


def padding(draw, may_crop=True):
    """A shape, amounts that suit it in every mode, and the shape that they make."""
    shape = draw.shape(draw.rank(least=1), beside=2, may_be_empty=False)
    amounts, padded = [], list(shape)
    for dim in range(-1, -1 - draw.form.randint(1, min(len(shape), 3)), -1):
        crops = [may_crop and draw.form.chance(0.15) for _ in range(2)]
        most = (shape[dim] - 1) // (3 if any(crops) else 1)
        amounts += [margin(draw, most) * (-1 if crop else 1) for crop in crops]
        padded[dim] += sum(amounts[-2:])
    return shape, amounts, padded


def pad(draw):
    shape, amounts, _ = padding(draw)
    x, mode = bits(draw, shape), draw.op.variant
    if mode != "constant" or draw.call.chance(0.3):
        return Sample(x, amounts, mode)
    return Sample(x, amounts, mode, domains.number(draw, draw.dtype, values.positive).real)


def pad_backward(draw):
    mode = draw.form.choice(PAD_MODES[1:])
    _, amounts, padded = padding(draw, may_crop=mode != "circular")
    gradient = draw.tensor(padded, domain=domains.whole(values.ordinary))
    return Sample(gradient, amounts, mode)


def pack_downsample_2d(draw):
    rows, factor, columns = draw.shape(3)
    return Sample(bits(draw, (rows * factor, columns)), max(factor, 1))


def kv_append(draw):
    batch, heads, tokens, size = draw.shape(4, beside=3)
    if batch * tokens > 2000:  # the reference loops over both
        batch, tokens, size, heads = sorted((batch, heads, tokens, size))
    length = tokens + margin(draw, 2 * tokens + 2)
    sizes = (size, draw.form.choice([size, size, size // 2 + 1]))
    source = draw.dtype if draw.dtype in FLOAT8 else draw.other_dtype(REAL)
    domain = domains.convertible(source, draw.dtype)
    caches = [draw.updated((batch, heads, length, size)) for size in sizes]
    entries = [draw.tensor((batch, heads, tokens, size), source, domain) for size in sizes]
    if draw.form.chance(0.4):
        return Sample(*caches, *entries, draw.call.randint(0, length - tokens))
    leading = draw.form.choice([(), (1,), (batch,)])
    places = torch.rand(*leading, length + 2, generator=draw.make.generator).argsort() - 2
    positions = places.to(draw.form.choice([torch.int32, torch.int64]))[..., :tokens]
    return Sample(*caches, *entries, positions)


SAMPLERS = {
    "concat": concat,
    "repeat_kv": repeat_kv,
    "materialize": materialize,
    "copy_": copy_,
    "permute": permute,
    "transpose": transpose,
    "slice": slice_,
    "pad": pad,
    "_pad_backward": pad_backward,
    "pack_downsample_2d": pack_downsample_2d,
    "kv_append": kv_append,
}
