"""The benchmark of fused functions, on small inputs and with a stopped clock."""

import contextlib
import dataclasses
import json

import torch

from benchmarks.fusion import __main__ as command
from benchmarks.fusion.workloads import WORKLOADS
from benchmarks.harness import case, inductor, output, timing


def small(workload):
    def cut(x):
        return case.meta(
            x.dtype, *(size if size < 32 else 64 if size > 128 else 32 for size in x.shape)
        )

    args = case.map_tensors(cut, workload.case.args)
    return dataclasses.replace(workload, case=dataclasses.replace(workload.case, args=args))


def test_every_function_is_checked_and_judged(tmp_path, monkeypatch):
    def on_cpu(kind):
        original = kind.random_args
        monkeypatch.setattr(
            kind, "random_args", lambda self, device=None, seed=0: original(self, "cpu", seed)
        )

    on_cpu(case.Case), on_cpu(type(WORKLOADS["cross_entropy"].case))
    monkeypatch.setattr(command, "WORKLOADS", {name: small(x) for name, x in WORKLOADS.items()})
    monkeypatch.setattr(command, "precompile", lambda cases: None)
    monkeypatch.setattr(output, "describe_machine", lambda: {"gpu": "none", "torch": "any"})
    monkeypatch.setattr(inductor, "warm_cache", lambda jobs: [job() for job in jobs])
    monkeypatch.setattr(timing, "on_capture_stream", contextlib.nullcontext)
    monkeypatch.setattr(timing, "input_sets", lambda case: [case.random_args()])
    monkeypatch.setattr(timing, "floor_time", lambda *_: 1.6)
    monkeypatch.setattr(timing, "device_time", lambda *_: 2.0)
    monkeypatch.setattr(timing, "host_times", lambda calls: dict.fromkeys(calls, 1.0))

    path = tmp_path / "fusion.json"
    with torch._functorch.config.patch(donated_buffer=True):  # The command changes it.
        assert command.main(["--peers", "eager", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["workloads"]
    met = {row["name"] for row in rows if all(verdict["met"] for verdict in row["verdicts"])}
    assert len(rows) == 2 * len(WORKLOADS) - 1
    assert {name for name in met if "backward" not in name} == {
        "group_norm_silu",
        "softmax.few_rows",
    }
