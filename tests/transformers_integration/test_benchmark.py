"""The model and generation benchmarks, on tiny models."""

import json

from benchmarks.generate import __main__ as generate
from benchmarks.model.__main__ import main
from benchmarks.model.measure import measure
from benchmarks.model.rows import ROWS
from singe_ops._transformers.causal_lm import CausalLM


def test_every_row_is_checked_and_timed(tmp_path):
    path = tmp_path / "model.json"
    assert main(["--device", "cpu", "--json", str(path), "--peers", "stock"]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert list(rows) == [row.name for row in ROWS]
    for row in rows.values():
        assert row["ms"].keys() == {"stock", "singe"}
        assert row["relative_error"]["singe"] < 0.05


def test_a_wrong_contender_drops_out_alone():
    job = ROWS[0].job("cpu")
    entrants = {name: job.contender("stock") for name in ("stock", "liger", "singe")}
    entrants["liger"].call.model.norm.register_forward_hook(lambda module, args, output: -output)
    result = measure(job._replace(contender=entrants.get), list(entrants), "cpu")
    assert result.ms.keys() == {"stock", "singe"}
    assert "WrongResultError" in result.failures["liger"]


def test_generation_is_checked_and_timed(tmp_path, steps):
    path = tmp_path / "generate.json"
    patterns = ["*.padded", "qwen3.*", "qwen3moe*", "llama8b.2x*", "*request", "*.qwen2_5_vl"]
    options = ["--device", "cpu", "--json", str(path), "--peers", "stock"]
    assert generate.main([*patterns, *options]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert len(rows) == len(patterns)
    assert all(row["ms"].keys() == {"stock", "singe"} for row in rows.values())
    assert steps


def test_wrong_logits_fail_the_generation_benchmark(tmp_path, steps, monkeypatch, capsys):
    right = CausalLM.decode_step
    monkeypatch.setattr(CausalLM, "decode_step", lambda *args: -right(*args))
    options = ["--device", "cpu", "--json", str(tmp_path / "generate.json")]
    assert generate.main(["llama1b.1x512", *options]) == 1
    assert "FAILED its logits" in capsys.readouterr().out
