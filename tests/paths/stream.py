"""The streaming kernel: each of its walks, and each layout and access of an operand.

Rows of 272 or 64 elements are whole packs at every element size. Rows of 269 never are, but are
long enough for the planner to keep packs of 16 and a scalar tail. Windows need over 12,288 elements
on the emulator's GPU, and short rows over 4,096. `n` multiplies the rows.
"""

import torch
from torch import bfloat16, complex128, float32, float64, int64, uint8

from tests.paths.path import paths
from tests.support.layouts import (
    channels_last,
    dense,
    gapped,
    misaligned,
    ordered,
    stepped,
    transposed,
)
from tests.table import Sample

PACKED = (uint8, bfloat16, float32, int64)  # a 16-byte element is a pack by itself


def copy(columns, layout=dense, rows=47):
    return lambda make, n: Sample(make((rows * n, columns), layout))


def join(*widths, layout=dense, dtypes=()):
    def sampler(make, n):
        kinds = dtypes or [make.dtype] * len(widths)
        pairs = zip(widths, kinds, strict=True)
        return Sample([make((39 * n, width), layout, dtype=kind) for width, kind in pairs], 1)

    return sampler


def pad(mode, amounts, columns=272, layout=dense, rows=9):
    value = [3] if mode == "constant" else []
    return lambda make, n: Sample(make((6 * n, rows, columns), layout), amounts, mode, *value)


def pad_gradient(mode, amounts, columns, layout=dense):
    return lambda make, n: Sample(make((2 * n, 13, columns), layout), amounts, mode)


def add(shape, other, layout=dense):
    return lambda make, n: Sample(make((shape[0] * n, *shape[1:])), make(other, layout))


def masked(heads, rows):
    return lambda make, n: Sample(make((heads, rows * n, 272)), make.mask((rows * n, 272)), 3)


COPIES = (
    *paths("even", r"Stream<\w+, kEven.*kAligned", "materialize", copy(272, rows=301), bfloat16),
    *paths("ragged", r"kRagged.*kAligned.*kAligned", "materialize", copy(269), *PACKED[:3]),
    *paths("window", r"kWindow", "materialize", copy(272, misaligned), *PACKED),
    *paths("small", r"kEven, 1, 2,", "materialize", copy(272, misaligned, rows=5), bfloat16),
    *paths("small_unrolled", r"kEven, 1, 2,", "materialize", copy(269, gapped, rows=19), uint8),
    *paths("window_rows", r"kRagged.*kWindow", "materialize", copy(269, gapped), *PACKED),
    *paths("shifted", r"kShifted", "materialize", copy(269), *PACKED, out=misaligned),
    *paths("shifted_rows", r"kShifted", "materialize", copy(269, gapped), *PACKED, out=gapped),
    *paths("gather", r"kScattered", "materialize", copy(269, stepped), uint8, float32),
    *paths("gather", r"kEven, 1,", "materialize", copy(269, stepped), complex128),
    *paths(
        "two_rows",  # a pack spans at most two rows, whose places take long to work out
        r"kTwoRows",
        "materialize",
        lambda make, n: Sample(make((9 * n, 6, 7, 19), gapped)[:, 1:, 1:]),
        uint8,
        float32,
    ),
    *paths(
        "shifted_unrolled",  # a widening copy loads so little that a thread takes several packs
        r"kShifted",
        "cast",
        lambda make, n: Sample(make((71 * n, 269)), float32),
        uint8,
        out=gapped,
    ),
    *paths("short_rows", r"kScattered", "materialize", copy(3, gapped, rows=1999), bfloat16),
    *paths("scatter", r"Stream<\w+, kEven, 1,", "materialize", copy(269), bfloat16, out=stepped),
    *paths("narrow_packs", r"kEven, [12],", "materialize", copy(6), bfloat16, out=ordered(gap=2)),
)

PROGRAMS = (
    *paths("bias", r"kEven.*kAligned", "add", add((901, 64), (64,)), bfloat16),
    *paths("odd_bias", r"kRagged.*kWindow", "add", add((47, 269), (269,)), uint8, float32),
    *paths("column", r"kEven.*kBroadcast", "add", add((9, 7, 64), (7, 1)), bfloat16),
    *paths("odd_column", r"kRagged.*kBroadcast", "add", add((3, 7, 269), (7, 1)), uint8, float64),
    *paths("shifted_column", r"kShifted.*kBroadcast", "add", add((7, 7, 269), (7, 1)), out=gapped),
    *paths(
        "mixed_sizes",  # packs of 2, 4 and 16 bytes side by side, none of them aligned
        r"kWindow.*kWindow",
        "where",
        lambda make, n: Sample(
            make.mask((12999 * n,), misaligned),
            make((12999 * n,), misaligned, dtype=bfloat16),
            make((12999 * n,), misaligned),
        ),
        float64,
    ),
    # So much lies between two reads of the mask that L2 would lose it. A small mask is pinned
    # there. For a large one, 11 heads advance together, in two uneven groups of ways.
    *paths("resident_mask", r"kResident", "masked_fill", masked(3, 90)),
    *paths("interleaved_heads", r"<bool, 2>, kAligned", "masked_fill", masked(11, 400), uint8),
)


def repeat(repeats, size, layout=dense):
    return lambda make, n: Sample(make((2, 3, 11 * n, size), layout), repeats)


REPEATS = (
    *paths("repeat", r"kEven.*kAligned", "repeat_kv", repeat(4, 64), bfloat16, complex128),
    *paths("repeat_window", r"kWindow", "repeat_kv", repeat(3, 272, gapped), uint8),
    *paths("repeat_shifted", r"kShifted", "repeat_kv", repeat(3, 64), out=misaligned),
    *paths("repeat_often", r"Stream<", "repeat_kv", repeat(37, 8), bfloat16),
)

CONCATENATIONS = (
    *paths("concat_even", r"kEven.*Concatenated.*kAligned", "concat", join(64, 16, 32), uint8),
    *paths(
        "concat_odd", r"kRagged.*Concatenated.*kWindow", "concat", join(269, 531, 1, 290), *PACKED
    ),
    *paths(
        "concat_spare_pieces", r"Concatenated<\w+, 2, 0, 16, 16", "concat", join(9, 70, 3, 41, 1)
    ),
    *paths("concat_shallow_search", r"2, 0, 64, 64", "concat", join(8, *[32] * 18), bfloat16),
    *paths("concat_short", r"Concatenated", "concat", join(1, 2, 3), bfloat16, complex128),
    *paths(
        "concat_shifted", r"kShifted.*Concatenated", "concat", join(269, 64), bfloat16, out=gapped
    ),
    *paths(
        "concat_strided", r"Concatenated.*kScattered", "concat", join(50, 45, 31, layout=stepped)
    ),
    *paths(
        "concat_one_strided",  # too small a part to give up packs for the others
        r"kRagged.*Concatenated",
        "concat",
        lambda make, n: Sample([make((97 * n, 128)), make((97 * n, 8), stepped)], 1),
    ),
    *paths(
        "concat_outer",  # a KV cache and its new token
        r"Concatenated<\w+, 3, 1,",
        "concat",
        lambda make, n: Sample([make((2, 3 * n, 21, 64), gapped), make((2, 3 * n, 1, 64))], 2),
        bfloat16,
    ),
    *paths(
        "concat_output",  # the halves go in one launch, around the floats
        r"Output<0, Concatenated",
        "concat",
        join(64, 269, 272, dtypes=[torch.float16, float32, torch.float16]),
    ),
)

PADS = (
    *paths("pad_even", r"kEven.*Padded", "pad_constant", pad("constant", (16, 32, 1, 2)), bfloat16),
    *paths("pad_odd", r"Padded.*kWindow", "pad_constant", pad("constant", (3, 2, 0, 1)), *PACKED),
    *paths(
        "pad_rows", r"Padded.*kTwoRows", "pad_constant", pad("constant", (3, 2), 19, rows=31), uint8
    ),
    *paths("pad_crop", r"Padded", "pad_constant", pad("constant", (-3, 2, 2, -1)), complex128),
    *paths("pad_shifted", r"kShifted.*Padded", "pad_constant", pad("constant", (1, 1)), out=gapped),
    *paths(
        "pad_short",
        r"Padded.*kScattered",
        "pad_constant",
        pad("constant", (0, 1), 3, rows=199),
        uint8,
    ),
    *(
        path
        for mode in ("reflect", "replicate", "circular")
        for reach in [f"Border::k{mode.title()}"]
        for path in (
            *paths(f"{mode}_rows", reach, f"pad_{mode}", pad(mode, (0, 0, 3, 2)), bfloat16),
            *paths(f"{mode}_both", reach, f"pad_{mode}", pad(mode, (19, 2, 1, 8)), uint8, float32),
            *paths(
                f"pad_gradient_{mode}",
                f"PadGradient.*{reach}",
                "_pad_backward",
                pad_gradient(mode, (3, 2, 1, 4), 277),
            ),
        )
    ),
    *paths(
        "pad_gradient_rows",
        r"PadGradient",
        "_pad_backward",
        pad_gradient("reflect", (0, 0, 2, 2), 64),
        bfloat16,
    ),
    *paths(
        "pad_gradient_strided",
        r"PadGradient",
        "_pad_backward",
        pad_gradient("replicate", (2, 2), 9, transposed),
    ),
    *paths(
        "pad_channels_last",
        r"Padded.*kTwoRows",
        "pad_reflect",
        lambda make, n: Sample(make((9 * n, 3, 9, 11), channels_last), (2, 1, 1, 2), "reflect"),
    ),
)

PATHS = (*COPIES, *PROGRAMS, *REPEATS, *CONCATENATIONS, *PADS)
