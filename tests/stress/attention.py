"""Random samples of rope, the norms and softmax."""

import torch

from tests.support import values
from tests.support.dtypes import FLOATS
from tests.table import Sample

MOST_MATRIX_ELEMENTS = 1 << 22  # rope's reference builds a matrix for each token


def rope(draw):
    size = draw.form.choice((2, 6, 7, 8, 16, 20, 32, 64, 80, 128))
    batch, heads, tokens = draw.shape(3, beside=size)
    if batch * tokens * size**2 > MOST_MATRIX_ELEMENTS:
        batch, tokens, heads = sorted((batch, heads, tokens))
    turned = 2 * draw.form.choice([size // 2, draw.form.randint(1, size // 2)])
    key_heads = draw.call.randint(min(heads, 1), heads)
    q, k = (draw.tensor((batch, count, tokens, size)) for count in (heads, key_heads))
    table, dtype = (
        (*draw.form.choice([(), (1,), (batch,)]), tokens, turned // draw.form.choice([1, 2])),
        draw.other_dtype(FLOATS),
    )
    cos, sin = draw.tensor(table, dtype), draw.tensor(table, dtype)
    return Sample(q, k, cos, sin, draw.form.chance(0.5), rotary_dim=turned)


def rope_like(draw):
    sample = rope(draw)
    return Sample(*sample.args, draw.form.chance(0.5), **sample.kwargs)


def rows(draw, least_rank=1):
    shape = draw.shape(draw.rank(least_rank))
    draw.allow_for_a_sum_of(shape[-1])
    return shape


def rms_norm(draw):
    x = draw.tensor(rows(draw))
    has_weight = draw.form.chance(0.8)
    weight = draw.tensor(x.shape[-1:], draw.other_dtype(FLOATS)) if has_weight else None
    offset = draw.form.choice([0.0, 1.0])
    return Sample(x, weight, eps=10 ** draw.call.uniform(-8, 0), weight_offset=offset)


def add_rms_norm(draw):
    sample = rms_norm(draw)
    x, weight = sample.args
    return Sample(x, draw.tensor(x.shape, draw.other_dtype(FLOATS)), weight, **sample.kwargs)


def masked_softmax(draw):
    causal = draw.form.chance(0.35)
    shape = rows(draw, least_rank=1 + causal)
    kind = draw.form.choice([None, torch.bool, torch.bool, torch.uint8, draw.other_dtype(FLOATS)])
    domain = None if kind in FLOATS else values.mostly(0, 1, one_in=4)
    mask = kind and draw.tensor(draw.broadcastable(shape), kind, domain)
    return Sample(draw.tensor(shape), mask, draw.call.uniform(-2, 2), causal)


def layer_norm(draw):
    x = draw.tensor(rows(draw))
    weight, bias = (
        draw.tensor(x.shape[-1:], draw.other_dtype(FLOATS)) if draw.form.chance(0.7) else None
        for _ in range(2)
    )
    # Under a smaller eps, a short row of nearly equal values magnifies the rounding of its mean.
    return Sample(x, weight, bias, 10 ** draw.call.uniform(-1, 0))


def softmax(draw):
    shape = draw.shape(draw.rank(1))
    dim = draw.form.randint(-len(shape), len(shape) - 1)
    draw.allow_for_a_sum_of(shape[dim])
    return Sample(draw.tensor(shape), dim)


SAMPLERS = {
    "rope": rope,
    "_rope_like": rope_like,
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "masked_softmax": masked_softmax,
    "layer_norm": layer_norm,
    "softmax": softmax,
    "log_softmax": softmax,
}
