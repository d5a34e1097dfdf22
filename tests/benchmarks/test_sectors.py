"""The sweep's floor of whole sectors, against a count of every byte."""

import random

import numpy as np
import pytest
import torch

from benchmarks.harness import ops, output
from benchmarks.harness.case import meta
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.sweep import __main__ as command
from benchmarks.sweep import draw_case, layouts
from benchmarks.sweep.sectors import count_sectors, sector_bytes
from tests.benchmarks.test_sweep import result_of

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def count_by_bytes(tensor):
    size = tensor.element_size()
    memory = np.zeros((tensor.untyped_storage().nbytes() // 32 + 1, 32), np.uint8)
    np.lib.stride_tricks.as_strided(
        memory.reshape(-1)[tensor.storage_offset() * size :],
        (*tensor.shape, size),
        (*(stride * size for stride in tensor.stride()), 1),
    )[...] = 1
    return memory.any(1).sum(), (memory.any(1) & ~memory.all(1)).sum()


@pytest.mark.parametrize("layout", [*layouts.UNSHARED, layouts.broadcast])
def test_sectors_agree_with_a_count_of_every_byte(layout):
    rng = random.Random(0)
    for _ in range(100):
        tensor = layout(rng, rng.choice(DTYPES), layouts.draw_shape(rng, rng.randint(4, 5000)))
        cut = tensor[tuple(slice(rng.randint(0, 2), None) for _ in tensor.shape)]
        for view in (tensor, cut, tensor[..., 1::2]):
            assert count_sectors(view) == count_by_bytes(view), (view, view.stride())


def test_a_partly_written_sector_is_read_too():
    dense, halves = meta(torch.float32, 100, 4), meta(torch.float32, 100, 8)[:, :4]
    assert sector_bytes(ops.COPY.on(dense, dense)) == 1600 + 1600
    assert sector_bytes(ops.COPY.on(dense, halves)) == 3200 + 1600
    assert sector_bytes(ops.COPY.on(halves, dense)) == 1600 + 2 * 3200
    assert sector_bytes(ops.SLICE.on(meta(torch.float32, 100, 16), [0, 6], [100, 4])) == 6400 + 1600


def test_overlapping_rows_are_refused():
    with pytest.raises(ValueError, match="interleave"):
        count_sectors(meta(torch.uint8, 100).unfold(0, 10, 5))


def test_a_dense_workload_keeps_its_bytes():
    for name in ("rms_norm.prefill", "add.transposed", "repeat_kv.prefill"):
        case = WORKLOADS[name].case
        assert sector_bytes(case) == case.nbytes


def test_the_sweep_measures_against_sectors(tmp_path, monkeypatch):
    floors = []

    def measure(name, *args, floor_bytes, **kwargs):
        floors.append(floor_bytes)
        return result_of(name, 100)

    monkeypatch.setattr(output, "describe_machine", lambda: {"gpu": "none", "torch": "any"})
    monkeypatch.setattr(command, "precompile", lambda cases: None)
    monkeypatch.setattr(command, "measure", measure)
    command.main(["movement.279", "--json", str(tmp_path / "sweep.json")])
    case = draw_case("movement", 279)
    assert floors == [sector_bytes(case)]
    assert floors[0] > 1.4 * case.nbytes
