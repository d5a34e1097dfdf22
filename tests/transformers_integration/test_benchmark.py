"""The model benchmark, on a tiny model."""

import json

import torch

from benchmarks.model import contenders
from benchmarks.model.__main__ import main
from benchmarks.model.measure import measure
from benchmarks.model.rows import ROWS


def test_every_row_is_checked_and_timed(tmp_path, monkeypatch):
    monkeypatch.delitem(contenders.PATCHES, contenders.LIGER)  # It needs a GPU.
    path = tmp_path / "model.json"
    assert main(["--device", "cpu", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert list(rows) == [row.name for row in ROWS]
    for row in rows.values():
        assert row["ms"].keys() == {"stock", "singe"}
        assert row["relative_error"]["singe"] < 0.05


def test_a_wrong_contender_drops_out_alone():
    stock = contenders.build_llama(contenders.TINY, torch.device("cpu"))
    wrong, right = (contenders.with_singe(stock) for _ in range(2))
    wrong.model.model.norm.register_forward_hook(lambda module, args, output: -output)
    entrants = {"stock": contenders.Contender(stock), "liger": wrong, "singe": right}
    result = measure(ROWS[2].tiny(), entrants)
    assert result.ms.keys() == {"stock", "singe"}
    assert "WrongResultError" in result.failures["liger"]
