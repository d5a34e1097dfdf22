"""The ops that move elements. Their references move bytes, so they serve every dtype."""

import numpy as np
import torch
import torch.nn.functional as F

from tests.support.dtypes import EVERY, FLOAT8, promote
from tests.support.layouts import (
    channels_last,
    dense,
    expanded,
    gapped,
    misaligned,
    ordered,
    stepped,
    transposed,
)
from tests.support.tensors import bytes_of, from_bytes, with_strides
from tests.table.op import Op, Sample

LAYOUTS = (dense, transposed, misaligned, gapped, stepped, expanded)


def rearranging(move):
    """A reference that applies `move` to the positions of the elements, and gathers by them."""

    def reference(x, *args, **kwargs):
        return gathered(x, move(positions(x), *args, **kwargs))

    return reference


def positions(x):
    return torch.arange(x.numel()).view(x.shape)


def gathered(x, at):
    return from_bytes(bytes_of(x).reshape(-1, x.element_size())[at], x.dtype)


def stand_in(x):
    """Laid out as `x`, in a dtype for which torch has every op."""
    return torch.empty_strided(x.shape, x.stride())


def concat_samples(make):
    yield Sample([make((2, 3)), make((4, 3))])
    yield Sample([make((3, 5), layout) for layout in LAYOUTS], dim=1)
    yield Sample([make((2, 3, 4), transposed), make((2, 1, 4), gapped)], -2)
    yield Sample([make((3, 4), transposed)])  # still a copy
    yield Sample([make((5,)), make((1,)), make((3,), stepped)], -1)
    yield Sample([make((2, 3, 2, 2), channels_last), make((2, 2, 2, 2), channels_last)], 1)
    yield Sample([make((2, 3, 2, 2), channels_last), make((2, 3, 2, 2))], 0)
    yield Sample([make((2, 3, 1, 2, 2), channels_last)] * 2, 2)
    yield Sample([make((0,)), make((1, 2, 3, 4)), make((0,))], -2)  # how a KV cache starts
    yield Sample([make((2, 0)), make((2, 3)), make((2, 0)), make((2, 1))], 1)
    yield Sample([make((0, 3)), make((0, 2))], 1)
    yield Sample([make((0,)), make((0,))])
    if make.dtype not in FLOAT8:  # which promote with nothing
        yield Sample([make((2, 3)), make((2, 2), dtype=torch.int8), make((2, 1))], 1)


def concat(tensors, dim=0):
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = promote(dtype, tensor.dtype)
    model = torch.cat([stand_in(tensor) for tensor in tensors], dim)
    if model.numel() == 0:
        return model.to(dtype)
    pieces = [bytes_of(tensor.to(dtype)) for tensor in tensors if tensor.numel()]
    return with_strides(from_bytes(torch.cat(pieces, dim % model.dim()), dtype), model.stride())


def repeat_kv_samples(make):
    for layout in LAYOUTS:
        yield Sample(make((2, 2, 3, 4), layout), 3)
    yield Sample(make((2, 2, 3, 8), ordered(0, 2, 1, 3)), 2)  # as a projection leaves the heads
    yield Sample(make((1, 2, 2, 3)), 1)  # still a copy
    yield Sample(make((1, 1, 1, 1)), n_rep=5)
    yield Sample(make((2, 2, 0, 4)), 2)


def materialize_samples(make):
    for layout in (*LAYOUTS, channels_last):
        yield Sample(make((2, 3, 2, 5), layout))
    yield Sample(make((2,) * 7, transposed))  # no two dims merge
    yield Sample(make((4, 3), lambda shape: ((1, 1), 0)))  # sliding windows
    yield Sample(make(()))
    yield Sample(make((3, 0, 2), transposed))


def copy_samples(make):
    yield Sample(make((3, 5)), make((3, 5)))
    yield Sample(make((3, 5), gapped), make((3, 5), transposed))
    yield Sample(make((3, 5), transposed), make((3, 5), stepped))
    yield Sample(make((2, 3, 4), stepped), make((3, 1)))
    yield Sample(make((3, 5), misaligned), make(()))
    yield Sample(make(()), make(()))
    yield Sample(make((0, 3)), make((3,)))
    yield Sample(make((3, 5), gapped), make.mask((5,), dtype=torch.int16))
    yield Sample(make((3, 5), dtype=torch.complex128), make((3, 5), transposed))


def permute_samples(make):
    for layout in LAYOUTS:
        yield Sample(make((2, 3, 4), layout), (2, 0, 1))
    yield Sample(make((2, 3, 1, 4)), dims=[0, -2, 1, -1])
    yield Sample(make((2, 3)), (0, 1))  # still a copy
    yield Sample(make((2, 2, 2, 2, 3, 2)), (4, 1, 5, 3, 0, 2))
    yield Sample(make(()), ())
    yield Sample(make((2, 0, 3)), (1, 2, 0))


def transpose_samples(make):
    for layout in LAYOUTS:
        yield Sample(make((2, 3, 4), layout))
    yield Sample(make((2, 3, 4)), 0, -1)
    yield Sample(make((2, 3, 4)), dim0=1, dim1=1)
    yield Sample(make(()), 0, -1)
    yield Sample(make((0, 3)))


def slice_samples(make):
    for layout in LAYOUTS:
        yield Sample(make((3, 4, 5), layout), (1, 0, 2), (2, 4, 2))
    yield Sample(make((3, 4)), (0, 0), (3, 4))  # still a copy
    yield Sample(make((3, 4)), starts=[2, 3], sizes=[1, 1])
    yield Sample(make((3, 4)), (3, 1), (0, 2))  # an empty box may start at the end
    yield Sample(make(()), (), ())


def box(x, starts, sizes):
    return x[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))]


def pad_samples(mode):
    def sampler(make):
        for layout in LAYOUTS:
            yield Sample(make((2, 3, 4), layout), (2, 1, 1, 2), mode)
        yield Sample(make((2, 3, 2, 3), channels_last), (1, 1, 1, 0), mode)
        yield Sample(make((4,)), (3, 3), mode=mode)  # both mirror images overlap
        yield Sample(make((2, 2, 3)), (0, 1, 1, 0, 1, 1), mode)
        yield Sample(make((3, 4)), (0, 0, 2, 1), mode)
        yield Sample(make((4, 6)), (-1, 2, 1, -2), mode)
        yield Sample(make((4, 5), transposed), (-1, -2), mode)
        yield Sample(make((2, 3)), (), mode)
        yield Sample(make((0, 3)), (1, 2), mode)
        if mode == "constant":
            yield Sample(make((2, 3), gapped), (1, 2, 3, 0), value=make.number())
            yield Sample(make((2, 0)), (2, 1), mode, make.number())  # nothing but border
            yield Sample(make((2, 3)), (-3, 2), mode, make.number())
            yield Sample(make(()), ())
        if mode == "replicate":
            yield Sample(make((1, 2)), (5, 4, 3, 3), mode)
        if mode == "circular":
            yield Sample(make((2, 3)), (3, 3, 2, 2), mode)  # one whole turn

    return sampler


def padded_positions(x, pad, mode):
    """Where each element of the result comes from. A constant border is -1."""
    pairs = [(0, 0)] * (x.dim() - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    at = positions(x).numpy()
    if not pairs:
        return torch.tensor(at)

    def crop(array):
        ends = zip(pairs, array.shape, strict=True)
        return array[tuple(slice(max(-a, 0), size + min(b, 0)) for (a, b), size in ends)]

    def grow(array, *args, **kwargs):
        return np.pad(array, np.maximum(pairs, 0), *args, **kwargs)

    # A circular pad wraps what is left after cropping. The mirrors see what is cropped too.
    if mode == "constant":
        return torch.tensor(grow(crop(at), constant_values=-1))
    if mode == "circular":
        return torch.tensor(grow(crop(at), "wrap"))
    return torch.tensor(crop(grow(at, "edge" if mode == "replicate" else "reflect")))


def pad(x, pad, mode="constant", value=None):
    border = torch.tensor([value or 0], dtype=torch.float64).to(x.dtype)
    elements = torch.cat([bytes_of(x).reshape(-1, x.element_size()), bytes_of(border)])
    result = from_bytes(elements[padded_positions(x, pad, mode)], x.dtype)
    return with_strides(result, F.pad(stand_in(x), pad).stride()) if mode == "constant" else result


def pack_samples(make):
    for layout in LAYOUTS:
        yield Sample(make((6, 5), layout), 3)
    yield Sample(make((4, 3)), 1)
    yield Sample(make((4, 1), gapped), factor=4)
    yield Sample(make((0, 3)), 2)
    yield Sample(make((4, 0)), 2)


def pack(x, factor):
    return torch.cat([x[row::factor] for row in range(factor)], 1)


PAD_MODES = ("constant", "reflect", "replicate", "circular")

OPS = (
    Op("concat", concat_samples, concat, EVERY),
    Op(
        "repeat_kv",
        repeat_kv_samples,
        rearranging(lambda x, n_rep: x.repeat_interleave(n_rep, 1)),
        EVERY,
    ),
    Op("materialize", materialize_samples, rearranging(lambda x: x), EVERY),
    Op("copy_", copy_samples, torch.Tensor.copy_, EVERY, updates=(0,)),
    Op("permute", permute_samples, rearranging(torch.permute), EVERY),
    Op(
        "transpose",
        transpose_samples,
        rearranging(lambda x, dim0=-2, dim1=-1: x.transpose(dim0, dim1)),
        EVERY,
    ),
    Op("slice", slice_samples, rearranging(box), EVERY),
    *(Op("pad", pad_samples(mode), pad, EVERY, variant=mode) for mode in PAD_MODES),
    Op("pack_downsample_2d", pack_samples, rearranging(pack), EVERY),
)
