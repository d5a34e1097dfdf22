"""Gathered inputs in each strategy, and the sums of their gradients. `n` multiplies the rows."""

import torch
from torch import bfloat16, float32, float64, int32

from tests.paths.path import paths
from tests.support.layouts import dense, gapped, transposed
from tests.table import Sample
from tests.table.gathers import indices, weighted

READ = r"Gathered<\w+<[^>]*>, \w+<[^>]*>, \w+>, "
WHOLE, WINDOW, SCATTERED = READ + "kAligned, [48]", READ + "kWindow", READ + "kScattered"


def rows(count, width, ending="stream", along=-1, layout=dense):
    def sampler(make, n):
        index = indices(make, (count * n, 3, 1), 37, True, dtype=int32)
        table = make((37, width), layout)
        return weighted(table, index, make(index.shape), -2, True, ending, along)

    return sampler


def elements(ending):
    def sampler(make, n):
        table, index = make((33 * n, 50), transposed), indices(make, (33 * n, 256), 50)
        return weighted(table, index, make((256,)), -1, ending=ending)

    return sampler


def targets(make, n):
    return weighted(make((99 * n, 50)), indices(make, (99 * n, 1), 50), make((64,)), -1)


def sums(count, width, length, padding=0.0):
    """A share of the indices may all be one, as a padding token's are."""

    def sampler(make, n):
        index = indices(make, (count * n, 1), length)
        index[torch.rand(index.shape, generator=make.generator) < padding] = length // 2
        # Small integers add up exactly, so that one term lost or counted twice shows.
        return Sample(make((count * n, width)).round(), index, -2, (length, width), False)

    return sampler


GATHER, BACKWARD = "fused_gather", "_gather_backward"

PATHS = (
    *paths("gather_rows", "Stream<.*kEven.*" + WHOLE, GATHER, rows(101, 64), bfloat16),
    *paths("gather_odd_rows", "kRagged.*" + WINDOW, GATHER, rows(41, 131, layout=gapped)),
    *paths("gather_elements", "Stream<.*" + SCATTERED, GATHER, elements("stream")),
    *paths("gather_targets", READ + "kBroadcast", GATHER, targets),
    *paths("gather_and_sum", "Reduce<.*kKept.*" + WHOLE, GATHER, rows(51, 64, "reduce", -2)),
    *paths(
        "gather_and_dot", "kReduced, kRagged.*" + WINDOW, GATHER, rows(51, 7, "reduce"), bfloat16
    ),
    *paths("gather_held_rows", "Row<.*" + WHOLE, GATHER, rows(21, 256, "row")),
    *paths("gather_held_elements", "Row<.*" + SCATTERED, GATHER, elements("row")),
    *paths("segments", r"SegmentSum<.*, 8, 32, true", BACKWARD, sums(301, 24, 97), bfloat16),
    *paths(
        "segments_padded", r"f64, i16, 1, 32, false", BACKWARD, sums(2500, 3, 700, 0.6), float64
    ),
    *paths("segments_few_keys", r"f32, i16, 4, 32, false", BACKWARD, sums(1024, 8, 3), float32),
    *paths("segments_long_table", r"i32, 1, 32, true", BACKWARD, sums(99, 1, 40000), float32),
    *paths("segments_and_gaps", r"i16, 4, 32, true", BACKWARD, sums(45, 520, 70, 0.3), float32),
)
