"""Each path through the kernels is reached, gives the right values, and stays inside its output."""

import re

import pytest
import torch

from tests.paths import PATHS, stream
from tests.support import plans, values
from tests.support.backends import on
from tests.support.compare import assert_same_bits
from tests.support.guard import assert_guard_intact, guarded
from tests.table import movement

each_path = pytest.mark.parametrize("path", PATHS, ids=str)

# The planner unrolls and splits by how much work a multiprocessor gets. This factor is about the
# ratio of a real GPU's to the emulator's, and odd, so that it makes no size a multiple of a pack.
FULL_SIZE = 65
# Below full size, a real GPU may read these by elements and not by windows.
BY_ELEMENTS = [path for path in stream.PATHS if path.label != "masked_fill"]


def run_and_check(path, factor, device):
    op = path.op
    only_moves = op in movement.OPS and path.name != "concat_output"
    sample = path.sample(factor, values.any_bits if only_moves else values.ordinary)
    expected, given = op.expected(sample), sample.to(device)
    if op.has_out:
        given.kwargs["out"] = guarded(expected[0].shape, expected[0].dtype, device, path.out)
    for result, wanted in zip(op.outcome(op.function, given), expected, strict=True):
        (assert_same_bits if only_moves else op.assert_values)(result, wanted)
    if op.has_out:
        assert_guard_intact(given.kwargs["out"])


def planned(path, factor, gpu):
    def without_values(count, dtype, generator):
        return torch.empty(count, dtype=dtype, device="meta")

    sample = path.sample(factor, without_values)
    sample = sample.map(lambda tensor: tensor.to("meta"))
    if path.op.has_out:
        result = sample.apply(path.op.function)
        sample.kwargs["out"] = guarded(result.shape, result.dtype, "meta", path.out)
    return " ".join(plans.variants(path.op.function, sample, gpu))


@pytest.mark.sanitize
@each_path
def test_path(path, device):
    run_and_check(path, 1, device)


@on("cuda")
@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=[pytest.mark.sanitize] * (p in BY_ELEMENTS)) for p in PATHS],
    ids=str,
)
def test_path_at_full_size(path, device):
    run_and_check(path, FULL_SIZE, device)


@each_path
def test_path_is_reached(path):
    assert re.search(path.reaches, planned(path, 1, plans.EMULATED))
    assert re.search(path.reaches, planned(path, FULL_SIZE, plans.H100))


@pytest.mark.parametrize(
    "feature",
    [
        pytest.param(r"Stream<\w+, kEven, \d+, [2-8],", id="even_unrolled"),
        pytest.param(r"Stream<\w+, kRagged, \d+, [2-8],", id="ragged_unrolled"),
        pytest.param(r"Stream<\w+, kShifted, \d+, [2-8],", id="shifted_unrolled"),
        pytest.param(r"InShared<[^>]*true>", id="swizzled"),
        pytest.param(r"InShared<[^>]*false>", id="unswizzled"),
        pytest.param(r"InShared<[^>]*true, \w+>", id="wraps_once"),
        pytest.param(r"kReduced, k\w+, \d+, [2-8],", id="several_rows_a_thread"),
        pytest.param(r"kKept, k\w+, \d+, [2-8],", id="several_packs_a_thread"),
    ],
)
def test_some_path_has_the_feature(feature):
    assert any(re.search(feature, planned(path, 1, plans.EMULATED)) for path in PATHS)


def test_names_are_unique():
    assert len({str(path) for path in PATHS}) == len(PATHS)
