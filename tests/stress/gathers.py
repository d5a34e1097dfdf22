"""Random gathers, and their gradients."""

import math

import torch

from tests.table import Sample, gathers


def _geometry(draw):
    """The shape of a gather, that of its table, an index, its dim and whether it wraps."""
    shape = draw.shape(draw.rank(least=1))
    dim, wraps = -draw.form.randint(1, len(shape)), draw.form.chance(0.5)
    sizes, index_shape = [], []
    for size in shape:
        in_table, in_index = draw.form.choice([(size, 1), (size, 1), (1, size), (size, size)])
        sizes.append(in_table)
        index_shape.append(in_index)
    sizes[dim], index_shape[dim] = draw.call.randint(2, 2 * shape[dim] + 2), shape[dim]
    dtype, layout = draw.form.choice([torch.int32, torch.int64]), draw.layout(len(shape))
    index = gathers.indices(draw.make, index_shape, sizes[dim], wraps, layout, dtype)
    return shape, sizes, index, dim, wraps


def fused(draw):
    shape, sizes, index, dim, wraps = _geometry(draw)
    ending, along = draw.form.choice(list(gathers.ENDINGS)), -draw.form.randint(1, len(shape))
    draw.allow_for_a_sum_of(shape[along] ** 2 * (ending != "stream"))
    weight = draw.tensor(draw.broadcastable(shape))
    return gathers.weighted(draw.tensor(sizes), index, weight, dim, wraps, ending, along)


def gather_backward(draw):
    shape, sizes, index, dim, wraps = _geometry(draw)
    draw.allow_for_a_sum_of((math.prod(shape) * sizes[dim] / max(math.prod(sizes), 1)) ** 2)
    return Sample(draw.tensor(shape), index, dim, sizes, wraps)


SAMPLERS = {"_gather_backward": gather_backward}
