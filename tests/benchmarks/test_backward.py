"""The backward benchmark's byte counts, gradient check and verdicts."""

import contextlib
import json

import pytest
import torch

from benchmarks.backward import __main__ as command
from benchmarks.backward import measure
from benchmarks.backward.passes import bytes_moved
from benchmarks.harness import inductor, output, targets, timing
from benchmarks.harness.case import Case
from benchmarks.harness.check import WrongResultError
from benchmarks.harness.result import Result
from benchmarks.harness.workloads import WORKLOADS, Large
from benchmarks.sweep.shrink import shrink

MIB = 1 << 20


def small(name):
    return shrink(WORKLOADS[name].case, MIB // 4)


@pytest.mark.parametrize(
    ("name", "nbytes"),
    [
        ("concat.last_dim", 0),
        ("permute.heads", 0),
        ("sum.rows", 0),
        # The first gradient is the incoming one, which is read for the second.
        ("add.bias", 128 * MIB + 8192),
        ("repeat_kv.cache", (512 + 64) * MIB),
        ("slice.qkv", (128 + 192) * MIB),
        ("pad.head_dim", 2 * 80 * MIB),
        ("where.dense", (64 + 3 * 128) * MIB),
        ("rope.prefill", (2 * 160 + 2) * MIB),
        ("swiglu.prefill", 5 * 112 * MIB),
        ("masked_softmax.causal", 3 * 512 * MIB),
        ("fuse.adam", (3 + 3 + 3) * 64 * MIB),
    ],
)
def test_bytes_moved(name, nbytes):
    assert bytes_moved(WORKLOADS[name].case) == nbytes


def test_a_right_result_with_a_wrong_gradient_is_rejected():
    def swiglu(gate, up):
        return gate * gate.detach().sigmoid() * up

    with pytest.raises(WrongResultError):
        measure.check_gradients(swiglu, small("swiglu.prefill"), "cpu")


@pytest.mark.parametrize(
    ("device_us", "met"),
    [
        ({"singe": 102, "eager": 200, "inductor": 100}, True),
        ({"singe": 104, "eager": 200, "inductor": 100}, False),
        ({"singe": 0, "eager": 100}, True),
        ({"singe": 0, "eager": 0, "inductor": 100}, True),
        ({"singe": 50, "eager": 0, "inductor": 100}, False),
    ],
)
def test_verdicts(device_us, met):
    (verdict,) = targets.judge_backward(Result("", "", 0, device_us))
    assert verdict.met == met


def test_the_command_times_only_passes_that_compute(tmp_path, monkeypatch, capsys):
    def device_time(function, sets):
        return 1.0 + len(function(*sets[0]))

    def on_cpu(case, device=None, seed=0, random_args=Case.random_args):
        return random_args(case, "cpu", seed)

    workloads = {name: Large(name, small(name)) for name in ("concat.last_dim", "rope.prefill")}
    monkeypatch.setattr(command, "WORKLOADS", workloads)
    monkeypatch.setattr(Case, "random_args", on_cpu)
    monkeypatch.setattr(output, "describe_machine", lambda: {"gpu": "none", "torch": "any"})
    monkeypatch.setattr(inductor, "warm_cache", lambda jobs: None)
    monkeypatch.setattr(measure, "kernels_of", lambda work: [])
    monkeypatch.setattr(timing, "on_capture_stream", contextlib.nullcontext)
    monkeypatch.setattr(timing, "input_sets", lambda case: [case.random_args()])
    monkeypatch.setattr(timing, "floor_time", lambda nbytes: 1.5)
    monkeypatch.setattr(timing, "device_time", device_time)

    path = tmp_path / "backward.json"
    with torch._functorch.config.patch(donated_buffer=True):  # The command changes it.
        assert command.main(["--peers", "eager", "--json", str(path)]) == 0
    assert [each["device_us"] for each in json.loads(path.read_text())["workloads"]] == [
        {"singe": 0, "eager": 0},
        {"floor": 1.5, "singe": 3, "eager": 3},
    ]
    concat, rope = (line.split()[1:] for line in capsys.readouterr().out.splitlines()[-2:])
    assert concat == ["-", "views", "views", "-", "ok"]
    assert rope == ["1.5", "3.0", "3.0", "0.500", "ok"]
