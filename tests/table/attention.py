"""The ops of an attention layer. Their references are the usual torch expressions, in float64."""

import math

import torch

from tests.support.dtypes import EVERY, FLOATS, common_dtype, computed_in
from tests.support.layouts import expanded, gapped, misaligned, ordered, stepped, transposed
from tests.support.tensors import bytes_of, with_strides
from tests.table.op import Op, Sample

projected = ordered(0, 2, 1, 3)  # heads as a projection leaves them, inside each token


def rounded(exact, dtype):
    return exact.to(computed_in(dtype)).to(dtype).contiguous()


def rope_samples(make):
    def sample(table, *options, shape=(2, 3, 5, 8), heads=(), tables=(), dtype=None, **named):
        q, k = make(shape, *heads), make((shape[0], 2, *shape[2:]), *heads)
        cos, sin = (make(table, *tables, dtype=dtype) for _ in range(2))
        return Sample(q, k, cos, sin, *options, **named)

    yield sample((2, 5, 8))
    yield sample((1, 5, 8), heads=[projected])
    yield sample((5, 8), True)
    yield sample((5, 4), heads=[gapped], rotary_dim=4)  # half of the channels pass through
    yield sample((5, 4), rotary_dim=8)  # an entry for each pair
    yield sample((2, 5, 3), True, rotary_dim=6)
    yield sample((2, 5, 6), True, heads=[stepped], tables=[transposed])
    yield sample((5, 6), shape=(1, 1, 5, 7), tables=[misaligned])  # an odd head size
    yield sample((1, 8), shape=(2, 3, 1, 8), dtype=torch.float32)  # float32 tables promote halves
    yield sample((0, 8), shape=(2, 3, 0, 8))


def rope(q, k, cos, sin, interleaved=False, transposed=False, rotary_dim=None):
    """Multiplies by the matrix of the rotation, built for each token."""
    turned = rotary_dim or cos.shape[-1]
    if turned != cos.shape[-1]:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else t.tile(2) for t in (cos, sin))
    channels = torch.arange(turned)
    firsts, seconds = channels.view(-1, 2).t() if interleaved else channels.view(2, -1)
    quarter_turn = torch.zeros(turned, turned, dtype=torch.float64)
    quarter_turn[firsts, seconds], quarter_turn[seconds, firsts] = -1, 1
    matrix = torch.diag_embed(cos.double()) + sin.double().unsqueeze(-1) * quarter_turn
    matrix = matrix.mT if transposed else matrix

    def turn(x):
        exact = x.to(torch.float64, copy=True)
        pattern = "sij,bhsj->bhsi" if cos.dim() == 2 else "bsij,bhsj->bhsi"
        exact[..., :turned] = torch.einsum(pattern, matrix, exact[..., :turned])
        return rounded(exact, torch.promote_types(x.dtype, cos.dtype))

    return turn(q), turn(k)


def rope_like_samples(make):
    for layout, transposed_too in [(projected, False), (gapped, True), (projected, True)]:
        q, k = make((2, 3, 5, 8), layout), make((2, 1, 5, 8))
        yield Sample(q, k, make((5, 6)), make((5, 6)), layout is gapped, transposed_too)
    yield Sample(q, k, make((5, 4)), make((5, 4)), True, True, rotary_dim=8)


def rope_like(q, k, *rest, **options):
    """Its results have heads inside tokens if `q` has."""
    layout = projected if q.stride(1) < q.stride(2) else ordered()
    return [with_strides(y, layout(y.shape)[0]) for y in rope(q, k, *rest, **options)]


def rms_norm_samples(make):
    yield Sample(make((3, 8)), make((8,)))
    yield Sample(make((2, 3, 7)), None)
    yield Sample(make((3, 7), transposed), make((7,), stepped), 0.5)
    yield Sample(make((2, 3, 2, 8), projected), make((8,)), eps=1e-5, weight_offset=1.0)  # Gemma's
    yield Sample(make((3, 8), gapped), make((8,), misaligned, dtype=torch.float32))
    yield Sample(make((3, 5), expanded), make((5,)))
    yield Sample(make((5,)), make((5,)))
    yield Sample(make((4, 1)), make((1,)), 0.5)
    yield Sample(make((0, 8)), make((8,)))
    yield Sample(make((3, 0)), make((0,)))


def rms_norm(x, weight, eps=1e-6, weight_offset=0.0):
    exact = x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt()
    return rounded(exact if weight is None else exact * (weight.double() + weight_offset), x.dtype)


def add_rms_norm_samples(make):
    for sample in rms_norm_samples(make):
        x, *rest = sample.args
        yield Sample(x, make(x.shape), *rest, **sample.kwargs)
    yield Sample(make((3, 8)), make((3, 8), transposed, dtype=torch.float32), make((8,)))


def add_rms_norm(x, residual, *args, **kwargs):
    total = (x + residual).contiguous()
    return rms_norm(total, *args, **kwargs), total


def softmax_samples(make):
    def hiding(shape, *args):
        """A mask that leaves the first key, so that no row is NaN."""
        mask = make.mask(shape, *args)
        mask[..., 0] = 0
        return mask

    yield Sample(make((2, 3, 8)), hiding((3, 8)), 0.5)
    yield Sample(make((3, 7)))
    yield Sample(make((2, 2, 3, 7)), hiding((2, 1, 1, 7)), causal=True)  # the last 3 of 7 tokens
    yield Sample(make((4, 4), transposed), None, -0.25, True)
    yield Sample(make((2, 3, 5), gapped), make((3, 5), transposed), scale=2.0)
    yield Sample(make((2, 3, 5), stepped), make((5,), dtype=torch.float32), 0.5, True)
    yield Sample(make((3, 5), misaligned), hiding((3, 5), gapped, torch.uint8))
    yield Sample(make((1, 5)), hiding((3, 5)))  # the mask grows the result
    yield Sample(make((4, 1)))
    yield Sample(make((0, 5)), hiding((5,)))
    yield Sample(make((3, 0)))


def masked_softmax(x, mask=None, scale=1.0, causal=False):
    scores = x.double() * scale
    if mask is not None and mask.is_floating_point():
        scores = scores + mask
    elif mask is not None:
        scores = torch.where(mask.bool(), -math.inf, scores)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = scores + torch.full((queries, keys), -math.inf).triu(keys - queries + 1)
    return rounded(scores.softmax(-1), x.dtype)


def gated_samples(*options):
    def sampler(make):
        yield Sample(make((3, 7)), make((3, 7)), *options)
        yield Sample(*make((3, 16)).chunk(2, -1), *options)  # the halves of one projection
        yield Sample(make((3, 5), transposed), make((5,), stepped), *options)
        yield Sample(make((3, 5)), make((3, 5), dtype=torch.float32), *options)
        yield Sample(make(()), make(()), *options)
        yield Sample(make((0, 3)), make((0, 3)), *options)

    return sampler


def gated(activation):
    def reference(gate, up, *_):
        return rounded(activation(gate.double()) * up.double(), common_dtype(gate, up))

    return reference


def silu(x):
    return x * x.sigmoid()


def gelu(x):
    return x * torch.special.ndtr(x)


def gelu_tanh(x):
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()


def kv_append_samples(make):
    def sample(where, tokens=3, cache=(), entries=(), v_size=8, dtype=None):
        caches = [make((2, 2, 7, size), *cache) for size in (8, v_size)]
        new = [make((2, 2, tokens, size), *entries, dtype=dtype) for size in (8, v_size)]
        return Sample(*caches, *new, where)

    yield sample(2)
    yield sample(torch.tensor([5, 0, 3]), entries=[projected])
    yield sample(4, cache=[gapped], entries=[projected])  # up to the very end
    yield sample(6, tokens=1, cache=[projected], v_size=5)
    yield sample(torch.tensor([[1, 2, 3], [6, 5, 0]], dtype=torch.int32), cache=[gapped], v_size=5)
    yield sample(torch.tensor([[-1, -7, 6], [-(2**32), 0, -(2**62)]]))  # only two are written
    yield sample(torch.tensor([[4]]), tokens=1, cache=[stepped])
    yield sample(0, dtype=torch.bool)
    yield sample(7, tokens=0)


def kv_append(k_cache, v_cache, k, v, start):
    batch, _, tokens, _ = k.shape
    positions = start if torch.is_tensor(start) else torch.arange(start, start + tokens)
    for cache, entries in [(k_cache, k), (v_cache, v)]:
        target, source = bytes_of(cache), bytes_of(entries.to(cache.dtype))
        for sequence, places in enumerate(positions.expand(batch, tokens).tolist()):
            for token, place in enumerate(places):
                if place >= 0:
                    target[sequence, :, place] = source[sequence, :, token]


def gated_op(name, activation, *options):
    # 1 + erf cancels for a negative gate, so the error there is that of a product of size 16.
    return Op(name, gated_samples(*options), gated(activation), FLOATS, *options, ulps=4, scale=16)


OPS = (
    Op("rope", rope_samples, rope, FLOATS, ulps=2, scale=16),
    Op("_rope_like", rope_like_samples, rope_like, FLOATS, ulps=2, scale=16, public=False),
    Op("rms_norm", rms_norm_samples, rms_norm, FLOATS, ulps=8),
    Op("add_rms_norm", add_rms_norm_samples, add_rms_norm, FLOATS, ulps=8),
    # The error of a score, of size 12 at most, becomes a relative error of its exponential.
    Op("masked_softmax", softmax_samples, masked_softmax, FLOATS, ulps=16),
    gated_op("swiglu", silu),
    gated_op("geglu", gelu_tanh, "tanh"),
    gated_op("geglu", gelu, "none"),
    Op("kv_append", kv_append_samples, kv_append, EVERY, differentiable=False, updates=(0, 1)),
)
