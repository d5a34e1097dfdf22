"""The README's chart."""

import json

import pytest

from benchmarks.chart import __main__ as chart


def write_results(path, **device_us):
    workloads = [
        {"name": "add.dense", "size": "large", "device_us": {"floor": 100, **device_us}},
        {"name": "decode.add", "size": "small", "device_us": {}},
    ]
    path.write_text(json.dumps({"gpu": "H100", "torch": "2.11.0+cu130", "workloads": workloads}))
    return str(path)


def test_the_chart_gives_the_large_workloads_in_the_same_bytes_each_time(tmp_path):
    results = write_results(tmp_path / "results.json", singe=100, eager=400, inductor=125)
    first, second = tmp_path / "first.svg", tmp_path / "second.svg"
    for picture in (first, second):
        chart.main([results, str(picture)])
    svg = first.read_text()
    assert svg == second.read_text()
    for text in ("add.dense", "eager torch, geomean 0.25", "Inductor, geomean 0.80", "H100"):
        assert text in svg
    assert "decode.add" not in svg


def test_a_run_without_a_peer_is_refused(tmp_path, capsys):
    results = write_results(tmp_path / "results.json", singe=100, eager=400)
    with pytest.raises(SystemExit):
        chart.main([results, str(tmp_path / "chart.svg")])
    assert "add.dense has no time for inductor" in capsys.readouterr().err


@pytest.mark.parametrize("document", [[], {"rows": []}], ids=["ulps", "layer"])
def test_another_commands_results_are_refused(document, tmp_path, capsys):
    results = tmp_path / "results.json"
    results.write_text(json.dumps(document))
    with pytest.raises(SystemExit):
        chart.main([str(results), str(tmp_path / "chart.svg")])
    assert "it holds no large workload" in capsys.readouterr().err
