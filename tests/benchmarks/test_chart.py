"""The README's chart."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks.chart.__main__ import main

GENERATE = {"llama1b.1x512": {"ms": {"singe": 1.25, "stock": 14.5}}}
MODEL = {
    "sdpa.training": {"ms": {"stock": 170.2, "liger": 130.0, "singe": 110.9}},
    "lora.training": {"ms": {"compiled": 400.0, "singe": 250.0}},
}


def draw(folder, *documents):
    paths = [folder / f"{index}.json" for index in range(len(documents))]
    for path, rows in zip(paths, documents, strict=True):
        path.write_text(json.dumps({"rows": rows}))
    main([*map(str, paths), str(folder / "out.svg")])
    return (folder / "out.svg").read_text()


def test_it_shows_each_time_and_is_the_same_in_every_run(tmp_path):
    picture = draw(tmp_path, GENERATE, MODEL)
    texts = set(ElementTree.fromstring(picture).itertext())
    assert {f"{ms} ms" for ms in (1.25, 14.5, 170, 130, 111, 400, 250)} <= texts
    assert {"stock", "torch.compile", "Liger", "singe"} <= texts
    assert draw(tmp_path, GENERATE, MODEL) == picture


@pytest.mark.parametrize("generate", [{}, [], {"llama1b.1x512": {"ms": {"singe": 1.0}}}])
def test_it_leaves_no_job_out(generate, tmp_path, capsys):
    with pytest.raises(SystemExit):
        draw(tmp_path, generate, MODEL)
    assert "llama1b.1x512" in capsys.readouterr().err
    assert not (tmp_path / "out.svg").exists()
