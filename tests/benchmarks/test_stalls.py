"""Batches of changing shape keep to few kernels."""

import json

import pytest
import torch

from benchmarks.stalls import __main__ as command
from benchmarks.stalls import count, workload

# Forward, and with the backward pass, over the first 400 batches.
KERNELS = {
    "masked_softmax": (9, 18),
    "concat": (8, 8),
    "sum": (2, 2),
    "rms_norm": (2, 4),
    "rope": (2, 4),
    "repeat_kv": (2, 3),
    "swiglu": (1, 2),
    "masked_fill": (4, 8),
    "add": (1, 1),
    "pad": (3, 3),
    "argmax": (1, 1),
    "all": (35, 54),
}


def test_the_count_of_kernels():
    found = count.kernels_by_op(workload.batches(400), "sm_90")
    assert {name: (len(k.forward), len(k.with_backward)) for name, k in found.items()} == KERNELS


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_the_command_times_steps_only_on_a_gpu(has_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setenv("SINGE_CACHE_DIR", str(tmp_path))
    command.main(["--steps", "1", "--backward", "--json", str(tmp_path / "stalls.json")])
    document = json.loads((tmp_path / "stalls.json").read_text())
    assert document["kernels"]["all"][0] == len(workload.OPS)
    assert len(document.get("stall_seconds", [])) == has_gpu
