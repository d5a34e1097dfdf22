"""The marching kernel, which the planner takes for large copies of short runs.

`n` multiplies the slowest dim, or else the one that is marched along.
"""

from torch import bfloat16, complex128, uint8

from tests.paths.path import one_input, paths
from tests.support.layouts import dense, gapped, misaligned, transposed
from tests.table import Sample


def concat(rows, *widths):
    """Along the last dim, of pieces that each have other strides."""
    layouts = [dense, transposed, gapped, misaligned]
    return lambda make, n: Sample(
        [make((rows * n, 3, width), layouts[at % 4]) for at, width in enumerate(widths)], -1
    )


PATHS = (
    *paths(
        "march_holes",  # and the last pack is partial
        r"March<.*Padded",
        "pad_constant",
        one_input((7001, 7, 4), (1, 2, 2, -2), "constant", 3),
        uint8,
    ),
    *paths(
        "march_mirrors",
        r"March<.*kReflect",
        "pad_reflect",
        one_input((301, 3, 7, 5), (3, 1, 2, 4, 1, 0), "reflect", layout=gapped),
        bfloat16,
    ),
    *paths(
        "march_in_planes",  # the slowest dim is padded, so threads march along the next
        r"March<.*Padded<\w+, 3",
        "pad_replicate",
        lambda make, n: Sample(make((1, 3, 8002 * n, 5)), (1, 0, 0, 0, 1, 1), "replicate"),
        uint8,
    ),
    *paths("march_two_pieces", r"March<.*Concatenated", "concat", concat(9001, 9, 2), uint8),
    *paths(
        "march_many_pieces", r"March<.*Concatenated", "concat", concat(601, *[5, 1, 3, 2] * 4, 1)
    ),
    *paths("march_gaps", r"March<4", "materialize", one_input((60001, 5), layout=gapped), uint8),
    *paths(
        "march_to_gaps",
        r"March<1, \d+, true",
        "materialize",
        one_input((30001, 3)),
        bfloat16,
        complex128,
        out=gapped,
    ),
)
