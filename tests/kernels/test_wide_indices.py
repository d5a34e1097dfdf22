"""Offsets past 2^32 elements, from a few elements spread over a storage that is never touched.

The system gives untouched pages no memory, so the emulator can run 64-bit kernels too.
"""

import mmap

import pytest
import torch

import singe_ops
from tests.support import values
from tests.support.backends import on_kernels
from tests.support.compare import assert_same_bits
from tests.support.tensors import Maker

pytestmark = [on_kernels, pytest.mark.xdist_group("huge")]

# Row 1 starts past 2^31, which is negative as an int32, and row 2 past 2^32, which wraps to row 0.
PITCH = 2**31 + 3
ROWS = 3


@pytest.fixture
def spread(device):
    """Copies a CPU tensor of three rows of bytes to a view whose rows are PITCH apart."""
    size = (ROWS - 1) * PITCH + (1 << 20)

    def copy(rows):
        if device.type == "cpu":  # unreserved, so that a small machine does not refuse it
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
            storage = torch.frombuffer(mmap.mmap(-1, size, flags), dtype=torch.uint8)
        else:
            storage = torch.empty(size, dtype=torch.uint8, device=device)
        return storage.as_strided(rows.shape, (PITCH, *rows.stride()[1:])).copy_(rows)

    yield copy
    torch.cuda.empty_cache()


def random_bytes(*shape):
    return Maker(torch.uint8, values.any_bits)((ROWS, *shape))


def reflected(x):
    return torch.cat([x[:, 1:2], x], 1)


@pytest.mark.parametrize(
    ("shape", "ours", "reference"),
    [
        pytest.param((1001,), singe_ops.materialize, torch.clone, id="stream"),
        pytest.param(
            (150, 161), singe_ops.transpose, lambda x: x.transpose(1, 2).clone(), id="tile"
        ),
        pytest.param(
            (1001,),
            lambda x: singe_ops.concat([x, x[:, 5:]], 1),
            lambda x: torch.cat([x, x[:, 5:]], 1),
            id="concatenated",
        ),
        pytest.param(
            (1001,), lambda x: singe_ops.pad(x, (1, 0), "reflect"), reflected, id="padded"
        ),
        pytest.param(
            (5, 6001),
            lambda x: singe_ops.pad(x.transpose(1, 2), (9, 1)),
            lambda x: torch.nn.functional.pad(x.transpose(1, 2), (9, 1)),
            id="spliced",
        ),
        pytest.param(
            (20001, 5),
            lambda x: singe_ops.pad(x, (2, 1)),
            lambda x: torch.nn.functional.pad(x, (2, 1)),
            id="march",
        ),
        pytest.param(
            (2, 4, 64),
            lambda x: singe_ops.repeat_kv(x, 2),
            lambda x: x.repeat_interleave(2, 1),
            id="repeated",
        ),
        pytest.param((1001,), lambda x: singe_ops.sub(x, x[2]), lambda x: x - x[2], id="broadcast"),
        pytest.param((1001,), lambda x: singe_ops.sum(x, 0), lambda x: x.sum(0), id="columns"),
        pytest.param((1001,), lambda x: singe_ops.sum(x, 1), lambda x: x.sum(1), id="rows"),
        pytest.param((40001,), singe_ops.argmax, torch.argmax, id="split_argmax"),
    ],
)
def test_reads(shape, ours, reference, spread):
    rows = random_bytes(*shape)
    x = spread(rows)
    assert singe_ops.plan(ours, x).index_bits == 64
    assert_same_bits(ours(x), reference(rows))


def test_kv_append_into_a_cache_of_far_apart_sequences(spread, device):
    expected, entries = random_bytes(2, 4, 32), random_bytes(2, 1, 32).flip(-1).to(device)
    k_cache, v_cache = spread(expected), torch.empty_like(expected, device=device)
    singe_ops.kv_append(k_cache, v_cache, entries, entries, torch.tensor([3], device=device))
    expected[:, :, 3:] = entries.cpu()
    assert_same_bits(k_cache.contiguous(), expected)


@pytest.mark.parametrize("turned", [False, True], ids=["stream", "tile"])
def test_writes(turned, spread, device):
    rows = random_bytes(150, 150)
    rows = rows.transpose(1, 2) if turned else rows
    out = spread(torch.zeros(rows.shape, dtype=torch.uint8))
    singe_ops.copy_(out, rows.to(device))
    assert_same_bits(out.contiguous(), rows)


def test_a_far_storage_offset_alone_keeps_narrow_indices(spread):
    rows = random_bytes(1001)
    last = spread(rows)[2]
    assert singe_ops.plan("materialize", last).index_bits == 32
    assert_same_bits(singe_ops.materialize(last), rows[2])


def test_a_gather_from_far_apart_rows(spread, device):
    rows, index = random_bytes(1001), torch.tensor([[2], [-2], [0]], dtype=torch.int32)
    lines = ["%0 = tensor uint8", "%1 = tensor int32", "%2 = index %0 %1 -2", "output %2"]
    text = "\n".join(["singe-program 2 float32", *lines])
    (result,) = torch.ops.singe.fused(text, [spread(rows), index.to(device)], [])
    assert_same_bits(result, rows[index[:, 0]])
