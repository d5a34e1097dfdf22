"""softmax, log_softmax and layer_norm. Their references are torch's, in float64."""

import torch
import torch.nn.functional as F

from tests.support.dtypes import FLOATS
from tests.support.layouts import expanded, gapped, misaligned, stepped, transposed
from tests.table.attention import rounded
from tests.table.op import Op, Sample


def softmax_samples(make):
    yield Sample(make((3, 8)))
    yield Sample(make((2, 3, 5), gapped), 1)
    yield Sample(make((4, 7), transposed), dim=0)
    yield Sample(make((3, 5), misaligned), -1, dtype=torch.float64)
    yield Sample(make((3, 5), expanded))
    yield Sample(make((4, 1)))
    yield Sample(make(()), 0)
    yield Sample(make((0, 5)))
    yield Sample(make((3, 0)))


def in_float64(function):
    def reference(x, dim=-1, dtype=None):
        dtype = dtype or x.dtype
        return rounded(function(x.to(dtype).double(), dim), dtype)

    return reference


def layer_norm_samples(make):
    yield Sample(make((3, 8)), make((8,)), make((8,)))
    yield Sample(make((2, 3, 7)))
    yield Sample(make((3, 7), transposed), make((7,), stepped), None, 0.5)
    yield Sample(make((3, 8), gapped), bias=make((8,), misaligned, dtype=torch.float32))
    yield Sample(make((5,)), make((5,)), make((5,)))
    yield Sample(make((4, 1)), make((1,)), make((1,)), 0.5)
    yield Sample(make((0, 8)), make((8,)))
    yield Sample(make((3, 0)), make((0,)))


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    exact = F.layer_norm(x.double(), x.shape[-1:], eps=eps)
    exact = exact if weight is None else exact * weight
    return rounded(exact if bias is None else exact + bias, x.dtype)


OPS = (
    Op("softmax", softmax_samples, in_float64(torch.softmax), FLOATS, ulps=16),
    # A difference may cancel, and keeps the error of its terms.
    Op("log_softmax", softmax_samples, in_float64(torch.log_softmax), FLOATS, ulps=4, scale=8),
    Op("layer_norm", layer_norm_samples, layer_norm, FLOATS, ulps=8, scale=16),
)
