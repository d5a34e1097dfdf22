"""The compiled layer's benchmark, on a tiny layer and with made-up clocks."""

import dataclasses
import json

import pytest
import torch

import singe_ops
from benchmarks.harness import inductor, output, timing
from benchmarks.harness.profiling import Kernel
from benchmarks.layer import __main__ as command
from benchmarks.layer import measure
from benchmarks.layer.llama import Sizes, Weights
from benchmarks.layer.rows import ROWS

TINY_ROWS = {row.name: dataclasses.replace(row, length=row.length // 64) for row in ROWS}


@pytest.fixture
def weights(monkeypatch):
    """Also leaves the layers uncompiled, and has every step take 100 us."""
    monkeypatch.setattr(inductor, "compiled", lambda function, mode: function)
    for clock in ("wall_time", "queued_time"):
        monkeypatch.setattr(timing, clock, lambda call, count: 100.0)
    return Weights(Sizes(hidden=64, mlp=128, heads=4, kv_heads=2, head_dim=16), "cpu")


def test_every_step_is_checked_timed_and_profiled(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "describe_machine", lambda: {"gpu": "none", "torch": "any"})
    monkeypatch.setattr(inductor, "warm_cache", lambda jobs: None)
    monkeypatch.setattr(measure, "kernels_of", lambda work, runs: [Kernel("matmul", 7, 90.0)])
    monkeypatch.setattr(command, "prepare", lambda: weights)
    monkeypatch.setattr(command, "ROWS", TINY_ROWS.values())
    path = tmp_path / "layer.json"
    assert command.main(["--rounds", "2", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["name"] for row in rows] == list(TINY_ROWS)
    for row in rows:
        assert 0 < row["relative_error"] < 0.02
        assert row["wall_us"] == row["device_us"] == {"plain": 100, "singe": 100}
        assert row["kernels"]["singe"] == [{"name": "matmul", "launches": 7, "us": 90}]
        assert [verdict["met"] for verdict in row["verdicts"]] == [True, True]


@pytest.mark.parametrize(
    ("step", "op", "wrong"),
    [
        ("prefill", "rope", lambda q, k, cos, sin: (q, k)),
        ("decode.16x2048.static", "kv_append", lambda *args: None),
        ("decode.16x2048.static", "repeat_kv", lambda x, n_rep: x.repeat(1, n_rep, 1, 1)),
        ("decode.16x2048.concat", "concat", lambda pair, dim: torch.cat(pair[::-1], dim)),
        ("training", "add", lambda residual, update: residual.detach() + update),
    ],
)
def test_a_wrong_layer_is_not_timed(step, op, wrong, weights, monkeypatch):
    monkeypatch.setattr(singe_ops, op, wrong)
    result, _ = measure.measure(TINY_ROWS[step], weights, rounds=1)
    assert result.error.startswith("WrongResultError")
    assert not result.verdicts()


def test_drift_between_rounds_cancels():
    drifting = {"plain": [100, 200, 300], "singe": [101, 260, 303]}
    slower = {"plain": [100, 200, 300], "singe": [103, 206, 309]}
    result = measure.RowResult("step", samples_us={"wall": drifting, "device": slower})
    assert [verdict.met for verdict in result.verdicts()] == [True, False]


def test_contenders_alternate_in_leading():
    ticks = iter(range(6))
    samples = timing.take_turns(lambda call: next(ticks), {"a": None, "b": None}, rounds=3)
    assert samples == {"a": [0, 3, 4], "b": [1, 2, 5]}
