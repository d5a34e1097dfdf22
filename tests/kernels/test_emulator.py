"""A kernel that is broken on purpose fails without a GPU."""

import shutil

import pytest
import torch

import singe_ops
from tests.emulator import KERNELS, emulate


def concat_odd_widths():
    pieces = [torch.randn(19, width).bfloat16() for width in (257, 3, 511)]
    torch.testing.assert_close(singe_ops.concat(pieces, 1), torch.cat(pieces, 1), rtol=0, atol=0)


def transpose():
    x = torch.randn(160, 136)
    torch.testing.assert_close(singe_ops.transpose(x), x.t(), rtol=0, atol=0)


def sum_all():
    x = torch.randint(100, (1 << 17,), dtype=torch.int32)
    torch.testing.assert_close(singe_ops.sum(x), x.sum())


FAULTS = {
    "wrong_lane": (concat_odd_widths, "stream.cuh", "item % kWidth, 1,", "0, 1,", "not equal"),
    "past_the_end": (
        concat_odd_widths,
        "window.cuh",
        "aligned + 2 * kWidth <= end",
        "true",
        "a load out of bounds",
    ),
    "misaligned": (concat_odd_widths, "window.cuh", "from - skipped", "from", "misaligned"),
    "no_barrier": (transpose, "tile.cuh", "sync_block();", "", "unwritten shared memory"),
    "early_read": (transpose, "tile.cuh", "wait_for_previous_kernel();", "", "previous kernel"),
    "lost_block": (sum_all, "reduce.cuh", "first < splits;", "first + 1 < splits;", "not equal"),
}


@pytest.mark.parametrize(
    ("case", "header", "right", "wrong", "symptom"), FAULTS.values(), ids=FAULTS
)
def test_a_broken_kernel_is_caught(case, header, right, wrong, symptom, tmp_path):
    with emulate():
        case()

    kernels = shutil.copytree(KERNELS, tmp_path / "kernels")
    source = (kernels / header).read_text()
    assert source.count(right) == 1
    (kernels / header).write_text(source.replace(right, wrong))
    with emulate(kernels=kernels), pytest.raises((AssertionError, RuntimeError), match=symptom):
        case()
