"""The row and rotary kernels, and the indexed stores of `kv_append`. `n` multiplies the rows."""

import torch
from torch import bfloat16, float32, float64, uint8

from tests.paths.path import paths
from tests.support.layouts import dense, gapped, misaligned, ordered, transposed
from tests.table import Sample
from tests.table.attention import projected


def norm(rows, length, layout=dense):
    return lambda make, n: Sample(make((rows * n, length), layout), make((length,)))


def softmax(rows, length, causal=False, layout=dense):
    def sampler(make, n):
        mask = make.mask((length,))
        mask[0] = False
        return Sample(make((n, rows, length), layout), mask, 0.5, causal)

    return sampler


def rope(size, turned, interleaved=False, layout=dense, width=None):
    def sampler(make, n):  # 5 + 2 heads, so that a thread's group of heads spans q and k
        q, k = (make((n, heads, 41 * 128 // size * 2, size), layout) for heads in (5, 2))
        tables = [make((q.shape[2], width or turned)) for _ in range(2)]
        return Sample(q, k, *tables, interleaved, rotary_dim=turned)

    return sampler


def append(size, indexed, layout=dense):
    def sampler(make, n):
        caches = [make((2 * n, 3, 9, size), layout) for _ in range(2)]
        entries = [make((2 * n, 3, 4, size), projected) for _ in range(2)]
        return Sample(*caches, *entries, torch.tensor([8, -1, 0, -9]) if indexed else 5)

    return sampler


PATHS = (
    *paths("row_short", r"Row<", "rms_norm", norm(999, 24), bfloat16),  # many rows to a warp
    *paths("row_warp", r"Row<\w+, kReduced, [2-8]", "rms_norm", norm(301, 128), bfloat16, float64),
    *paths("row_block", r"Row<\w+, kReduced, [2-8]", "rms_norm", norm(9, 4104), bfloat16, float32),
    *paths("row_odd", r"Row<\w+, kReduced, 1,", "rms_norm", norm(21, 1001), out=gapped),
    *paths("row_offset", r"Row<.*kWindow", "rms_norm", norm(21, 1000, misaligned), bfloat16),
    *paths("row_strided", r"Row<.*kScattered", "rms_norm", norm(39, 200, transposed)),
    *paths(
        "row_across",
        r"Row<\w+, kKept, [2-8]",
        "rms_norm",
        norm(72, 300, transposed),
        bfloat16,
        float64,
        out=transposed,
    ),
    *paths(
        "row_across_short",
        r"Row<\w+, kKept, [2-8]",
        "rms_norm",
        norm(6000, 3, transposed),
        out=transposed,
    ),
    *paths(
        "row_across_odd",
        r"Row<\w+, kKept, 1,",
        "rms_norm",
        norm(67, 1001, transposed),
        bfloat16,
        out=transposed,
    ),
    *paths(
        "row_against_the_grain",
        r"Reduce<.*Tile<",
        "rms_norm",
        lambda make, n: Sample(make((513, 4104), transposed), make((4104,))),
        bfloat16,
    ),
    *paths(
        "row_side_by_side",
        r"Row<\w+, kReduced, 8, 3, 8,",
        "rms_norm",
        norm(77, 760, transposed),
        bfloat16,
    ),
    *paths(
        "row_across_long",
        r"Row<\w+, kKept, 8, 8,",
        "rms_norm",
        norm(72, 1021, transposed),
        bfloat16,
        out=transposed,
    ),
    *paths("row_longest_of_block", r"Row<", "rms_norm", norm(1, 16384), bfloat16),
    *paths("row_cluster", r"Row<", "rms_norm", norm(2, 20000), bfloat16, float64),
    *paths("row_in_passes", r"Reduce<.*Stream<", "rms_norm", norm(1, 262145), bfloat16),
    *paths("softmax_causal", r"Row<", "masked_softmax", softmax(61, 304, True), bfloat16, float32),
    *paths(
        "softmax_across",
        r"Row<\w+, kKept, 4",
        "masked_softmax",
        softmax(100, 130, True, ordered(0, 2, 1)),
        out=ordered(0, 2, 1),
    ),
    # Each thread has idle lanes, and in the first a spare dim.
    *paths("softmax_small", r"kReduced, 1, 4,", "masked_softmax", softmax(5, 613), bfloat16),
    *paths("softmax_rounded", r"kReduced, 1, 12,", "masked_softmax", softmax(17, 1025), bfloat16),
    *paths(
        "softmax_rounded_pairs", r"kReduced, 2, 6,", "masked_softmax", softmax(17, 1026), bfloat16
    ),
    *paths("softmax_block", r"Row<", "masked_softmax", softmax(5, 4099)),
    *paths("softmax_in_passes", r"Reduce<.*Stream<", "masked_softmax", softmax(1, 262145, True)),
    *paths(
        "softmax_wide_cluster", "kReduced, 8, 4,", "masked_softmax", softmax(1, 90000), bfloat16
    ),
    *paths("softmax_cluster", r"Row<", "masked_softmax", softmax(2, 32769, True)),
    *paths(
        "row_two_outputs",
        r"Row<.*Output<1",
        "add_rms_norm",
        lambda make, n: Sample(make((9 * n, 4104)), make((9 * n, 4104)), make((4104,))),
        bfloat16,
    ),
    *paths("rotary_halves", r"Rotary<.*false, false, false, 8", "rope", rope(128, 128), bfloat16),
    *paths(
        "rotary_pairs", r"Rotary<.*true, false, false, 4", "rope", rope(128, 64, True, projected)
    ),
    *paths("rotary_odd", r"Rotary<.*false, false, false, 1", "rope", rope(77, 30, False, gapped)),
    *paths(
        "rotary_odd_pairs", r"Rotary<.*true, false, false, 1", "rope", rope(77, 30, True), bfloat16
    ),
    *paths("rotary_half_width", r"Rotary<.*true, 4", "rope", rope(128, 96, width=48)),
    *paths(
        "rotary_half_pairs", r"Rotary<.*true, 8", "rope", rope(128, 96, True, width=48), bfloat16
    ),
    *paths("append_at", r"Stream<.*Output<1", "kv_append", append(128, False), bfloat16),
    *paths("append_indexed", r"Indexed<", "kv_append", append(128, True), bfloat16),
    *paths("append_odd", r"Indexed<", "kv_append", append(77, True, gapped), uint8, float32),
)
