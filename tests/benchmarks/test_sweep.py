"""The sweep's cases, their selection and their summary."""

import json

import pytest

from benchmarks.harness import output
from benchmarks.harness.case import tensors_in
from benchmarks.harness.check import check
from benchmarks.harness.result import Result
from benchmarks.harness.workloads import WORKLOADS, Large
from benchmarks.sweep import FAMILIES, LARGE, MIDDLE, draw_case
from benchmarks.sweep import __main__ as command
from benchmarks.sweep.shrink import shrink
from benchmarks.sweep.summary import format_worst_cases, summarize

KIB, MIB = 1 << 10, 1 << 20


def result_of(name, singe, eager=100):
    return Result(name, "", 0, {"floor": 100, "singe": singe, "eager": eager})


@pytest.mark.parametrize("family", LARGE.cases_by_family)
def test_sweep_cases_are_seeded_large_and_varied(family):
    cases = [draw_case(family, index, seed=5) for index in range(40)]
    assert all(64 * MIB <= case.nbytes <= 256 * MIB for case in cases)
    assert str(draw_case(family, 7, seed=5)) == str(cases[7]) != str(draw_case(family, 7, seed=6))

    tensors = tensors_in([case.args for case in cases])
    assert all(tensor.is_meta for tensor in tensors)
    assert {tensor.dim() for tensor in tensors} == {2, 3, 4, 5, 6}
    assert {tensor.is_contiguous() for tensor in tensors} == {True, False}
    assert any(tensor.storage_offset() % 2 for tensor in tensors)
    assert len({case.op for case in cases}) >= 6


def test_sweep_summary():
    speeds = [0.5, 0.6, 0.99, *[1.0] * 37]
    results = [result_of("case", singe=100 / speed) for speed in speeds]
    summary = summarize([*results, Result("failed", "", 0, error="wrong")])
    assert (summary.cases, summary.median) == (40, 1.0)
    assert summary.fifth_percentile == pytest.approx(0.6)
    assert (summary.slower_than_eager, summary.slower_than_eager_beyond_noise) == (3, 2)
    assert [verdict.met for verdict in summary.verdicts(LARGE)] == [True, False, False]
    assert [verdict.target for verdict in summary.verdicts(MIDDLE)] == ["slower than eager"]


def test_published_cases_keep_their_names():
    assert (
        str(draw_case("movement", 216))
        == "pad(int32[4096,32,64]:[1,262144,4096], [25,46,29,19], 'constant')"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_middle_cases_span_their_band(family):
    sizes = [draw_case(family, index, band=MIDDLE).nbytes for index in range(30)]
    assert 256 * KIB <= min(sizes) < MIB
    assert 8 * MIB < max(sizes) <= 32 * MIB


def test_the_attention_expressions_agree_with_singe():
    cases = [draw_case("attention", index, band=MIDDLE) for index in range(60)]
    smallest = {case.op: case for case in sorted(cases, key=lambda case: -case.nbytes)}
    assert len(smallest) == 6
    for op, case in smallest.items():
        check("singe", op.singe, case, "cpu")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("rms_norm.prefill", "rms_norm(bfloat16[16,4096], bfloat16[4096], 1e-06)"),
        ("add.transposed", "add(bfloat16[256,256], bfloat16[256,256]:[1,256])"),
        ("permute.2d_f32_odd", "permute(float32[15,4099], [1,0])"),
        ("slice.qkv", "slice(bfloat16[32,6144], [0,0], [32,4096])"),
        ("repeat_kv.prefill", "repeat_kv(bfloat16[4,8,8,128]:[8192,128,1024,1], 4)"),
        (
            "concat.mla_heads",
            "concat([bfloat16[4,128,128]:[32768,256,1],bfloat16[4,128,64]:[64,0,1]], 2)",
        ),
    ],
)
def test_a_shrunk_workload_keeps_its_layout(name, call):
    assert str(shrink(WORKLOADS[name].case, 512 * KIB)) == call


def test_every_large_workload_shrinks_into_the_middle_band():
    limit = min(MIDDLE.shrunk_kib) * KIB
    for name, workload in WORKLOADS.items():
        if isinstance(workload, Large):
            assert MIDDLE.min_bytes <= shrink(workload.case, limit).nbytes <= limit, name


@pytest.mark.parametrize(
    ("argv", "names"),
    [
        (["movement.216", "reduction.5"], ["movement.216", "reduction.5"]),
        (["reduction", "--cases", "2"], ["reduction.0", "reduction.1"]),
        (["--cases", "1"], ["movement.0", "elementwise.0", "reduction.0"]),
        (["--middle", "attention.3", "*.sum.all.1024k"], ["attention.3", "shrunk.sum.all.1024k"]),
    ],
)
def test_only_the_named_cases_run(argv, names, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "describe_machine", lambda: {"gpu": "none", "torch": "any"})
    monkeypatch.setattr(command, "precompile", lambda cases: None)
    monkeypatch.setattr(command, "measure", lambda name, *args, **kwargs: result_of(name, 100))
    path = tmp_path / "sweep.json"
    assert command.main([*argv, "--json", str(path)]) == 0
    families = json.loads(path.read_text())["families"].values()
    assert [case["name"] for family in families for case in family["cases"]] == names


def test_a_case_that_loses_to_eager_is_listed_with_its_plan():
    loser = result_of("loser", singe=110)
    loser.launches = [{"family": "tile", "grid": "8 x 256", "variant": "Tile<>"}]
    results = [*(result_of("slow", singe=200, eager=300) for _ in range(20)), loser]
    for band, position in ((LARGE, -2), (MIDDLE, 1)):
        lines = format_worst_cases(results, band).splitlines()
        assert lines[position].startswith("loser")
        assert lines[position + 1].strip() == "tile 8 x 256 Tile<>"
