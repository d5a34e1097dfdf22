"""Programs that gather, and the op under their gradients."""

import torch

from tests.support.dtypes import FLOATS, name_of
from tests.support.layouts import dense, gapped, transposed
from tests.support.tensors import with_strides
from tests.table.arithmetic import laid_out_after
from tests.table.op import Op, Sample

# What follows `%4`, the gathered values times a weight. Each reaches another strategy.
ENDINGS = {
    "stream": ["output %4"],
    "reduce": ["%5 = sum %4 {along}", "output %5"],
    "row": ["%5 = mean %4 {along}", "%6 = sub %4 %5", "output %6"],
}


def indices(make, shape, length, wraps=False, layout=dense, dtype=torch.int64):
    def domain(count, dtype, generator):
        return torch.randint(-length * wraps, length, (count,), generator=generator, dtype=dtype)

    return make(shape, layout, dtype=dtype, domain=domain)


def weighted(table, index, weight, dim, wraps=False, ending="stream", along=-1):
    lines = [
        "singe-program 2 float32",
        *(f"%{n} = tensor {name_of(x.dtype)}" for n, x in enumerate([table, index, weight])),
        f"%3 = {'index' if wraps else 'gather'} %0 %1 {dim}",
        "%4 = mul %3 %2",
        *ENDINGS[ending],
    ]
    return Sample("\n".join([*lines, ""]).format(along=along), [table, index, weight], [])


def taken(table, index, dim):
    """`torch.take_along_dim`, for any ranks and for negative indices."""
    rank = max(table.dim(), index.dim(), -dim)
    table, index = (x[(None,) * (rank - x.dim())] for x in (table, index))
    return torch.take_along_dim(table, index.long() % max(table.shape[dim], 1), dim)


def fused(text, tensors, numbers):
    table, index, weight = tensors
    lines = [line.split() for line in text.splitlines()]
    result = taken(table.double(), index, int(lines[4][-1])) * weight.double()
    if "sum" in lines[6]:
        return [result.sum(int(lines[6][-1]), keepdim=True).to(table.dtype).contiguous()]
    if "mean" in lines[6]:
        result = result - result.mean(int(lines[6][-1]), keepdim=True)
    return [laid_out_after(result.to(table.dtype), [x.expand_as(result) for x in (index, weight)])]


def fused_samples(make):
    yield weighted(make((3, 5, 8)), indices(make, (3, 4, 1), 5), make((3, 4, 1)), -2)
    rows = indices(make, (4, 3, 1), 5, True, dtype=torch.int32)
    yield weighted(make((5, 8)), rows, make((4, 3, 1)), -2, True, "reduce", -2)
    yield weighted(make((3, 7), gapped), indices(make, (3, 1), 7, True), make((3, 2)), -1, True)
    columns = indices(make, (3, 6), 7, layout=transposed)
    yield weighted(make((3, 7), transposed), columns, make((6,)), -1, ending="row")
    yield weighted(make((4, 3)), indices(make, (0, 1), 4), make((3,)), -2)


def backward_samples(make):
    yield Sample(make((3, 4, 8)), indices(make, (3, 4, 1), 5), -2, (3, 5, 8), False)
    rows = indices(make, (4, 3, 1), 5, True, dtype=torch.int32)
    yield Sample(make((4, 3, 6), gapped), rows, -2, (5, 6), True)
    yield Sample(make((3, 6), transposed), indices(make, (3, 6), 4), -1, (3, 4), False)
    yield Sample(make((3, 6)), indices(make, (6,), 4), -1, (3, 4), False)
    yield Sample(make((0, 3)), indices(make, (0, 1), 4), -2, (4, 3), False)


def gather_backward(terms, index, dim, sizes, wraps):
    sums = torch.zeros(sizes, dtype=torch.float64)
    places = taken(torch.arange(sums.numel()).view(sizes), index, dim)
    sums.view(-1).index_add_(0, places.flatten(), terms.double().flatten())
    # The dims along which the index stands still are the fastest.
    varying = {dim} | {d for d in range(-index.dim(), 0) if index.shape[d] != 1}
    order = sorted(range(len(sizes)), key=lambda d: d - len(sizes) not in varying)
    return with_strides(sums.to(terms.dtype), torch.empty_permuted(sizes, order).stride())


SUMS = {"dtypes": FLOATS, "ulps": 4, "scale": 16, "public": False}

OPS = (
    Op("fused", fused_samples, fused, variant="gather", **SUMS),
    Op("_gather_backward", backward_samples, gather_backward, **SUMS),
)
