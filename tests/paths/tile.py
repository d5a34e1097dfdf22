"""The tiled kernel, which the planner takes for transposed inputs of 64 KB and more.

Each shape is just over that at its smallest element size, or over 2^18 elements if it is spliced.
It has more than one tile along each long dim. `n` multiplies one of them.
"""

from torch import bfloat16, complex128, float32, float64, uint8

from tests.paths.path import one_input, paths
from tests.support.dtypes import ONE_OF_EACH_SIZE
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


def permute(shape, dims, layout=dense):
    return one_input(shape, dims, layout=layout)


def flip(rows, columns, layout=dense):
    return permute((rows, columns), (1, 0), layout)


PATHS = (
    *paths("tile_even", r"Tile<\w+, kEven", "permute", flip(256, 320), *ONE_OF_EACH_SIZE),
    *paths("tile_odd", r"Tile<\w+, kShifted", "permute", flip(259, 263), *ONE_OF_EACH_SIZE[:4]),
    *paths(
        "tile_offset", r"Tile<\w+, kEven", "permute", flip(256, 320, misaligned), uint8, float32
    ),
    *paths("tile_gaps", r"Tile<\w+, kShifted", "permute", flip(259, 263, gapped), out=gapped),
    *paths(
        "tile_ragged",  # rows start on a sector, and end within a pack
        r"Tile<\w+, kRagged",
        "permute",
        lambda make, n: Sample(make((259, 263 * n)), (1, 0)),
        bfloat16,
        out=ordered(gap=13),
    ),
    *paths("tile_stepped", r"Tile<", "permute", flip(200, 131, stepped), float32),
    *paths("tile_scatter", r"TileOutput<.*kScattered", "permute", flip(200, 131), out=stepped),
    *paths(
        "three_to_planes", r"Tile<", "permute", permute((2, 11011, 3), (0, 2, 1)), uint8, float32
    ),
    *paths(
        "planes_to_three", r"Tile<", "permute", permute((2, 3, 11011), (0, 2, 1)), uint8, float32
    ),
    *paths("pairs_apart", r"Tile<", "permute", flip(20000, 2), bfloat16),
    *paths("small_matrices", r"Tile<", "permute", permute((999, 5, 7), (0, 2, 1)), bfloat16),
    *paths("short_pieces", r"Tile<", "permute", permute((90, 70, 3), (1, 0, 2)), float32),
    *paths(
        "six_dims", r"Tile<", "permute", permute((3, 7, 5, 6, 9, 7), (4, 1, 5, 3, 0, 2)), bfloat16
    ),
    *paths(
        "odd_dims",  # a tile's rows are no whole number of packs, and it keeps its packs even so
        r"Tile<\w+, kShifted, 8,",
        "permute",
        permute((13, 63, 10, 35), (3, 0, 2, 1)),
        bfloat16,
    ),
    *paths("twelve_dims", r"Tile<", "permute", permute((2,) * 12, [*range(12)][::-1]), complex128),
    *paths(
        "tile_one_of_two",
        r"Tile<.*Staged<0.*Staged<1",
        "add",
        lambda make, n: Sample(make((190 * n, 201)), make((190 * n, 201), transposed)),
        bfloat16,
        float64,
    ),
    *paths(
        "tile_mixed",  # a transposed mask, a broadcast row and a number
        r"Tile<.*Unstaged",
        "where",
        lambda make, n: Sample(make.mask((190 * n, 201), transposed), make((201,)), 2.5),
    ),
    *paths(
        "tile_in_concat",  # a transposed piece of 512 KB gets a launch of its own
        r"Stream<.*Tile<.*Stream<",
        "concat",
        lambda make, n: Sample([make((3, 130)), make((260 * n, 130), transposed), make((5, 130))]),
        complex128,
    ),
    *paths(
        "tile_in_pad",  # as does the inside of a pad whose runs are too short to splice
        r"Padded<.*Tile<",
        "pad_reflect",
        lambda make, n: Sample(make((3, 90 * n, 130), transposed), (2, 1, 3, 0), "reflect"),
        complex128,
    ),
    *paths(
        "tile_in_wide_pad",  # everything is filled first, in one launch
        r"^Stream<(?!.*Stream<).*Immediate.*Tile<",
        "pad_constant",
        lambda make, n: Sample(make((3, 90 * n, 130), transposed), (201, 100, 3, 0), "constant", 3),
        complex128,
    ),
    *paths(
        "spliced_pad",  # rows too short to be written apart from their borders
        r"^Tile<.*Spliced<.*Padded.*kAligned, \d+>, ",
        "pad_reflect",
        lambda make, n: Sample(make((13 * n, 80, 14, 14), channels_last), (2, 1, 3, 0), "reflect"),
        uint8,
        float32,
    ),
    *paths(
        "spliced_windows",  # the fastest dim is odd and padded, so some packs cross a border
        r"^Tile<.*Spliced<.*Padded.*kWindow",
        "pad_constant",
        lambda make, n: Sample(
            make((301, 101 * n, 5), transposed), (3, 1, -1, 2, 5, 11), "constant", 3
        ),
        uint8,
        bfloat16,
    ),
    *paths(
        "spliced_elements",  # a stepped input has no packs
        r"^Tile<.*Spliced<.*Padded.*kScattered",
        "pad_circular",
        lambda make, n: Sample(
            make((99 * n, 21, 9, 7), ordered(0, 2, 3, 1, step=2)), (1, 2, 0, 1, 4, 3), "circular"
        ),
        bfloat16,
    ),
    *paths(
        "spliced_concat",  # one piece lies the other way
        r"^Tile<.*Spliced<.*Concatenated",
        "concat",
        lambda make, n: Sample(
            [
                make((10501 * n, width), dense if width == 2 else transposed)
                for width in (9, 2, 1, 14)
            ],
            1,
        ),
        bfloat16,
    ),
)
