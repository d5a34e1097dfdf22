"""The ops without a wrapper of their own, which lie under `fuse` and under the derivatives."""

import torch

from tests.support.dtypes import FLOATS, name_of
from tests.support.layouts import gapped, transposed
from tests.table import movement
from tests.table.arithmetic import laid_out_after
from tests.table.op import Op, Sample


def program(dtype):
    """`a * b + n` and the maximum of `a` and `b`."""
    return (
        "singe-program 1 float32\n"
        f"%0 = tensor {name_of(dtype)}\n"
        f"%1 = tensor {name_of(dtype)}\n"
        "%2 = number float64\n"
        "%3 = fma %0 %1 %2\n"
        "%4 = maximum %0 %1\n"
        "output %3\n"
        "output %4\n"
    )


def fused_samples(make):
    yield Sample(program(make.dtype), [make((3, 7)), make((3, 7))], [0.5])
    yield Sample(program(make.dtype), [make((3, 5), transposed), make((5,))], [-1.25])
    yield Sample(program(make.dtype), [make((0, 5)), make((5,))], [2.0])


def fused(text, tensors, numbers):
    a, b = (tensor.double() for tensor in tensors)
    results = [a * b + numbers[0], torch.maximum(a, b)]
    return [laid_out_after(result.to(tensors[0].dtype), tensors) for result in results]


def updating_samples(make):
    yield Sample(program(make.dtype), [make((3, 7))], [make((3, 7)), make((3, 7))], [0.5])
    yield Sample(program(make.dtype), [make((3, 5), gapped)], [make((3, 5)), make((5,))], [2.0])


def fused_(text, updated, tensors, numbers):
    first, second = fused(text, tensors, numbers)
    updated[0].copy_(first)
    return [second]


def pad_backward_samples(make):
    for mode in ("reflect", "replicate", "circular"):
        yield Sample(make((2, 6, 7)), (2, 1, 1, 2), mode)
        yield Sample(make((3, 10), transposed), (3, 3), mode)  # the borders meet in one element
    yield Sample(make((3, 6)), (-1, 2), "reflect")  # a cropped element gets no gradient


def pad_backward(gradient, pad, mode):
    shape = list(gradient.shape)
    for index in range(len(pad) // 2):
        shape[-1 - index] -= pad[2 * index] + pad[2 * index + 1]
    sums = torch.zeros(shape, dtype=torch.float64)
    sources = movement.padded_positions(sums, pad, mode)
    sums.view(-1).index_add_(0, sources.flatten(), gradient.double().flatten())
    return sums.to(gradient.dtype)


FUSED = {"ulps": 1, "scale": 16, "public": False}

OPS = (
    Op("fused", fused_samples, fused, FLOATS, **FUSED),
    Op("fused_", updating_samples, fused_, FLOATS, differentiable=False, updates=(1,), **FUSED),
    Op("_pad_backward", pad_backward_samples, pad_backward, FLOATS, ulps=4, scale=16, public=False),
)
