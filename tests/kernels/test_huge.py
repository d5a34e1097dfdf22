"""Tensors of more than 2^32 elements, where a 32-bit index would wrap.

The inputs repeat with a prime period, so an index that is off by 2^31 or 2^32 reads another value.
Results are checked in chunks, which keeps a test under 20 GB.
"""

import pytest
import torch

import singe_ops

pytestmark = [pytest.mark.cuda, pytest.mark.huge, pytest.mark.xdist_group("huge")]

ROWS, COLUMNS = 65539, 65552  # rows of whole packs, 2^32 + 1,245,232 elements in all
CHUNK = 1 << 28
PERIOD = 251


@pytest.fixture(autouse=True)
def _memory_given_back():
    yield
    torch.cuda.empty_cache()


def periodic(*shape):
    count = torch.Size(shape).numel()
    period = torch.arange(PERIOD, dtype=torch.uint8, device="cuda")
    return period.expand(count // PERIOD + 1, PERIOD).contiguous().view(-1)[:count].view(shape)


def assert_equal(actual, expected, transform=lambda chunk: chunk):
    assert actual.shape == expected.shape
    step = max(CHUNK // actual[0].numel(), 1)
    for start in range(0, len(actual), step):
        rows = slice(start, start + step)
        assert torch.equal(actual[rows], transform(expected[rows])), f"from row {start}"


def test_misaligned_copy():
    x = periodic(ROWS * COLUMNS)[3:]
    assert_equal(singe_ops.materialize(x), x)


def test_slice():
    x = periodic(ROWS, COLUMNS)
    assert_equal(singe_ops.slice(x, (1, 3), (ROWS - 1, COLUMNS - 4)), x[1:, 3:-1])


def test_transpose():
    x = periodic(ROWS, COLUMNS)
    assert_equal(singe_ops.transpose(x), x.t())


def test_concat():
    x, tail = periodic(ROWS, COLUMNS), periodic(ROWS, 5)
    result = singe_ops.concat([x, tail], 1)
    assert_equal(result[:, :COLUMNS], x)
    assert_equal(result[:, COLUMNS:], tail)


def test_repeat_kv():
    x = periodic(1, 2, ROWS, COLUMNS // 4)
    result = singe_ops.repeat_kv(x, 2)
    for head in range(4):
        assert_equal(result[0, head], x[0, head // 2])


def test_pad():
    x = periodic(ROWS, COLUMNS)
    result = singe_ops.pad(x, (1, 0, 0, 1), "reflect")
    assert_equal(result[:-1, 1:], x)
    assert torch.equal(result[:-1, 0], x[:, 1])
    assert torch.equal(result[-1], result[-3])


def test_broadcast_add():
    x, bias = periodic(ROWS, COLUMNS), periodic(COLUMNS)
    assert_equal(singe_ops.add(x, bias), x, lambda chunk: chunk + bias)


def test_masked_fill_in_place():
    x, mask = periodic(ROWS, COLUMNS), periodic(COLUMNS) > 100
    singe_ops.masked_fill_(x, mask, 255)
    assert_equal(x, periodic(ROWS, COLUMNS), lambda chunk: chunk.masked_fill(mask, 255))


def test_sum_of_everything():
    periods, rest = divmod(ROWS * COLUMNS, PERIOD)
    expected = periods * sum(range(PERIOD)) + sum(range(rest))
    assert singe_ops.sum(periodic(ROWS, COLUMNS)).item() == expected


@pytest.mark.parametrize("dim", [0, 1])
def test_sum_over_one_dim(dim):
    x = periodic(ROWS, COLUMNS)
    expected = torch.cat([part.sum(dim) for part in x.split(4096, 1 - dim)])
    assert torch.equal(singe_ops.sum(x, dim), expected)


def test_reduction_to_more_than_2_to_the_32_outputs():
    x = periodic(ROWS * COLUMNS)
    assert_equal(singe_ops.amax(x.expand(2, -1), 0), x)


def test_argmax_reports_a_position_past_2_to_the_32():
    x = periodic(ROWS * COLUMNS)
    x[2**32 + 5] = x[-1] = 255
    assert singe_ops.argmax(x).item() == 2**32 + 5


def test_float32_sum_of_2_to_the_30_is_as_accurate_as_torch():
    x = torch.rand(1 << 30, device="cuda")
    exact = sum(part.double().sum().item() for part in x.split(CHUNK))
    one_rounding = exact * torch.finfo(torch.float32).eps / 2
    ours, theirs = (abs(total(x).item() - exact) for total in (singe_ops.sum, torch.sum))
    assert ours <= theirs + one_rounding


def test_rms_norm_of_more_than_2_to_the_31_elements():
    x = torch.zeros(2**23 + 16, 256, dtype=torch.bfloat16, device="cuda")
    x[-1] = 1
    assert_equal(singe_ops.rms_norm(x, None), x)


def test_softmax_of_more_than_2_to_the_31_rows():
    x = torch.zeros(2_200_000_000, 1, dtype=torch.float16, device="cuda")
    assert_equal(singe_ops.masked_softmax(x), x, torch.ones_like)
