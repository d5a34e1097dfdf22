"""The reduction kernel: packs along the reduced or the kept dims, in one block or split over many.

Every shape is reduced by `sum` of integers, which is exact, so that one element lost or counted
twice shows. Only elements narrower than a word keep wide packs on odd rows, and halves only if
there are many. `n` multiplies the first dim.
"""

from torch import bfloat16, float32, float64, int8, int16, int32, int64

from tests.paths.path import one_input, paths
from tests.support.layouts import dense, expanded, gapped, misaligned, stepped, transposed
from tests.table import Sample

ALONG, ACROSS = r"kReduced, ", r"kKept, "
WHOLE, SPLIT = r".*, false, \d", r".*, true, \d"


def over(dim, shape, layout=dense):
    return one_input(shape, dim, layout=layout)


def sums(name, reaches, sampler, *dtypes, **options):
    return paths(name, reaches, "sum", sampler, *dtypes or [int32], **options)


EVERYTHING = over(None, (70001,))
TALL = over(0, (9001, 12))

PATHS = (
    *sums("all_even", ALONG + "kEven" + SPLIT, over(None, (65536,))),
    *sums("all_odd", ALONG + "kRagged" + SPLIT, EVERYTHING, int8, int16),
    *sums("all_odd", ALONG + SPLIT, EVERYTHING, int32, int64),
    *sums("all_offset", ALONG + SPLIT + ".*kWindow", over(None, (70001,), misaligned), int8),
    *sums("all_gapped", ALONG + SPLIT + ".*kWindow", over(None, (301, 269), gapped), int8),
    *sums("all_stepped", ALONG + SPLIT, over(None, (30001,), stepped)),
    *sums("rows_of_3", ALONG + WHOLE, over(1, (20001, 3))),
    *sums("rows_of_7", ALONG + "kRagged, 8,.*kWindow", over(1, (9701, 7)), int16),
    *sums("rows_of_12", ALONG + "kEven, 4,.*kWindow", over(1, (5701, 12), misaligned), int16),
    *sums("rows_of_32", ALONG + "kEven" + WHOLE, over(1, (3001, 32)), int8, int32),
    *sums("rows_of_1001", ALONG + "kRagged" + WHOLE, over(1, (71, 1001)), int8, int16),
    *sums("rows_of_8192", ALONG + "kEven" + WHOLE, over(1, (9, 8192))),
    *sums("few_long_rows", ALONG + SPLIT, lambda make, n: Sample(make((3, 30001 * n)), 1)),
    *sums("channels", ALONG + SPLIT, over((0, 2), (41, 3, 777))),
    *sums("short_channels", ALONG, over((0, 2), (301, 37, 6))),
    *sums("tall", ACROSS + "kEven" + SPLIT, TALL),
    *sums("tall_odd", ACROSS + SPLIT, over(0, (9001, 7)), int8, int64),
    *sums("tall_of_3", ACROSS + "kRagged, 4,.*kWindow", over(0, (20001, 3)), int8),
    *sums("tall_of_3", ACROSS + "kEven, 1,", over(0, (30001, 3)), int16),
    *sums("tall_ragged", ACROSS + "kRagged" + SPLIT, over(0, (901, 131)), int8),
    *sums("wide", ACROSS + "kEven" + WHOLE, lambda make, n: Sample(make((2, 40000 * n)), 0)),
    *sums("middle", ACROSS + "kRagged" + WHOLE, over(1, (23, 11, 269)), int8, out=gapped),
    *sums("middle_stepped", ACROSS, over(1, (23, 37, 11), stepped)),
    *sums("columns_first", ACROSS, over(1, (301, 77), transposed), out=stepped),
    *sums("alternating", ACROSS, over((0, 2), (7, 5, 9, 33))),
    *sums("repeated", r"Reduce<", over(0, (301, 77), expanded)),
    # The other combiners have larger states, which pass through shuffles and the workspace.
    *paths("argmax_all", ALONG + SPLIT, "argmax", EVERYTHING, bfloat16, float64),
    *paths("argmax_turned", ALONG + SPLIT, "argmax", over(None, (301, 233), transposed)),
    *paths("argmin_tall", ACROSS + SPLIT, "argmin", TALL, int8, float32),
    *paths("amax_tall", ACROSS + SPLIT, "amax", TALL, bfloat16),
    *paths("logsumexp_all", ALONG + SPLIT, "logsumexp", EVERYTHING, bfloat16),
    *paths("logsumexp_tall", ACROSS + SPLIT, "logsumexp", TALL, float64),
    *paths("mean_tall", ACROSS + SPLIT, "mean", TALL, float32),
)
