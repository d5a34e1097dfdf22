"""The parts of the benchmarks that need no GPU: byte counts, the checker, the verdicts."""

import argparse
import json

import pytest
import torch

from benchmarks.forward import command, report
from benchmarks.harness import arguments, inductor, ops, targets
from benchmarks.harness.case import meta
from benchmarks.harness.check import WrongResultError, check
from benchmarks.harness.result import Result
from benchmarks.harness.workloads import WORKLOADS, Large

MIB = 1 << 20


def bf16(*sizes):
    return meta(torch.bfloat16, *sizes)


@pytest.mark.parametrize(
    ("name", "nbytes"),
    [
        ("add.dense", 384 * MIB),
        ("add.bias", 256 * MIB + 8192),
        ("where.dense", 448 * MIB),
        ("repeat_kv.cache", (64 + 512) * MIB),
        # Half of the first input's storage, and the expanded input once.
        ("concat.mla_heads", (128 + 192) * MIB + MIB // 2),
        # The columns outside the box are not read.
        ("slice.qkv", 256 * MIB),
        ("pad.head_dim", (80 + 128) * MIB),
        # The result is promoted to float32.
        ("mul.mixed_dtype", (128 + 256) * MIB + 65536),
        ("fuse.adam", 7 * 64 * MIB),
        ("sum.all", 128 * MIB + 2),
        ("decode.argmax", 151936 * 4 + 8),
    ],
)
def test_bytes_moved(name, nbytes):
    assert WORKLOADS[name].case.nbytes == nbytes


def test_a_copy_does_not_read_its_destination():
    assert ops.COPY.on(bf16(10, 8), bf16(1, 8).expand(10, 8)).nbytes == 160 + 16


def test_only_large_workloads_outgrow_l2():
    for name, workload in WORKLOADS.items():
        assert (workload.case.nbytes > 64 * MIB) == isinstance(workload, Large), name


def test_random_arguments_keep_the_layout_and_follow_the_seed():
    view = bf16(6, 10)[1:, 3:].t()
    case = ops.ADD.on(view, view)
    a, b = case.random_args("cpu", seed=1)
    assert (a.shape, a.stride(), a.storage_offset()) == ((7, 5), (1, 10), 13)
    assert not torch.equal(a, b)
    assert torch.equal(a, case.random_args("cpu", seed=1)[0])
    assert not torch.equal(a, case.random_args("cpu", seed=2)[0])


def test_a_description_gives_the_whole_call():
    case = ops.PAD.on(bf16(6, 10)[1:, 3:], (1, 2), "reflect")
    assert str(case) == "pad(bfloat16[5,7]:[10,1]+13, [1,2], 'reflect')"


def test_patterns_select_workloads(capsys):
    def select(*patterns):
        return arguments.parse_with_patterns(argparse.ArgumentParser(), patterns, WORKLOADS, "")[1]

    selected = select("*.add", "add.b*", "decode.add")
    assert [workload.name for workload in selected] == ["add.bias", "decode.add"]
    with pytest.raises(SystemExit):
        select("add.*", "nothing")
    assert "nothing matches 'nothing'" in capsys.readouterr().err


def test_without_a_gpu_the_command_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="need a CUDA GPU"):
        command.main([])


def check_in_place_of_singe(function, case):
    check("singe", function, case, "cpu")


def with_last_element(change, x):
    x.view(-1)[-1] = change(x.view(-1)[-1])
    return x


ADD = ops.ADD.on(bf16(64, 64), bf16(64))
SUM = ops.SUM.on(bf16(8, 1024), 1)
TRANSPOSE = ops.TRANSPOSE.on(meta(torch.float32, 8, 8), 0, 1)
COPY = ops.COPY.on(bf16(8, 8).t(), bf16(8, 8))
ARGMAX = ops.ARGMAX.on(bf16(8, 64), 1)


@pytest.mark.parametrize("case", [ADD, SUM, TRANSPOSE, COPY, ARGMAX], ids=str)
def test_the_checker_accepts_a_right_result(case):
    check_in_place_of_singe(case.op.eager, case)


WRONG = {
    "one value off by 3%": (ADD, lambda a, b: with_last_element(lambda v: v * 1.03, a + b)),
    "one NaN": (ADD, lambda a, b: with_last_element(lambda v: torch.nan, a + b)),
    "dtype": (ADD, lambda a, b: (a + b).float()),
    "shape": (ADD, lambda a, b: (a + b)[None]),
    "dropped tail": (SUM, lambda x, dim: x[:, :-1].sum(dim)),
    "one bit": (
        TRANSPOSE,
        lambda x, *dims: with_last_element(lambda v: v.nextafter(v + 1), x.t().contiguous()),
    ),
    "nothing written": (COPY, lambda dst, src: dst),
    "index": (ARGMAX, lambda x, dim: with_last_element(lambda v: v + 1, x.argmax(dim))),
}


@pytest.mark.parametrize("fault", WRONG)
def test_the_checker_rejects_a_wrong_result(fault):
    case, function = WRONG[fault]
    with pytest.raises(WrongResultError):
        check_in_place_of_singe(function, case)


def result_of(name, host=10.0, first_use=(), **device_us):
    host_us = {"singe": host, "torch.add": 10.0}
    return Result(name, "", 0, {"floor": 100.0, **device_us}, host_us, dict(first_use))


@pytest.mark.parametrize(
    ("result", "missed"),
    [
        (result_of("add.dense", singe=108), []),
        (result_of("add.dense", singe=110), ["speed"]),
        (result_of("argmax.logits", singe=117), []),
        (result_of("argmax.logits", singe=118), ["speed"]),
        (result_of("add.dense", singe=102, eager=200, inductor=100), []),
        (result_of("add.dense", singe=104, eager=200, inductor=100), ["time/peer"]),
        (result_of("add.dense", singe=100, inductor=200, compiled=102), []),
        (result_of("add.dense", singe=100, inductor=200, compiled=104), ["compiled/best"]),
        (result_of("add.dense", singe=102, inductor=100, compiled=104), ["compiled/best"]),
        (result_of("add.dense", singe=100, eager=200, compiled=50), []),
        (result_of("decode.add", singe=1, compiled=9), []),
        (result_of("decode.add", singe=1.35, eager=1.3), []),
        (result_of("decode.add", singe=1.45, eager=1.3, inductor=2), ["us over peer"]),
        (result_of("decode.argmax", singe=4.5, eager=8.8), ["time/eager"]),
        (result_of("decode.add", singe=1, host=12), ["host/add"]),
        (result_of("decode.rope", singe=1, host=12), []),
        (result_of("add.dense", singe=100, first_use={"cold": 200, "disk": 4}), ["cold ms"]),
        (result_of("add.dense", singe=100, first_use={"cold": 100, "disk": 6}), ["disk ms"]),
        (result_of("fuse.chain", singe=100, first_use={"cold": 200, "disk": 50}), []),
    ],
)
def test_verdicts(result, missed):
    verdicts = targets.judge(WORKLOADS[result.name], result)
    assert [verdict.target for verdict in verdicts if not verdict.met] == missed


def test_the_report_names_misses_and_failures():
    failed = Result("sum.all", "", 0)
    with failed.recording_errors():
        raise ValueError("bad stride")
    results = [result_of("add.dense", singe=100), result_of("add.bias", singe=400), failed]

    text = report.as_text(results, None)
    assert "MISSED speed 0.250 < 0.92" in text
    assert "sum.all: FAILED ValueError: bad stride" in text
    document = json.loads(json.dumps(report.as_json(results, None)))
    assert document["geometric_means"] == {"singe": pytest.approx(0.5)}


def test_the_report_says_which_ops_were_kept():
    kept, dissolved = (result_of(name, singe=100, compiled=100) for name in ("sum.all", "add.bias"))
    kept.kept_ops, dissolved.kept_ops = ["sum"], []
    _, heading, *rows = report.as_text([kept, dissolved], None).splitlines()[:4]
    assert [line.split()[-2] for line in (heading, *rows)] == ["kept", "sum", "none"]


def test_only_calls_count_as_kept_ops(monkeypatch):
    code = """
        # %add = call_function[target=torch.ops.singe.add.Tensor](args = (%a, %b))
        buf0 = torch.ops.singe.rms_norm.default(arg0_1, arg1_1)
    """
    monkeypatch.setattr("torch._inductor.utils.run_and_get_code", lambda function: (None, [code]))
    assert inductor.kept_singe_ops(print, ()) == ["rms_norm"]
