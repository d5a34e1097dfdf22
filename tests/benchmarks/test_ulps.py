"""The accuracy command, on a few inputs."""

import json
import math

import pytest
import torch

from benchmarks.ulps import __main__ as ulps

EPS = torch.finfo(torch.float16).eps


@pytest.mark.parametrize(
    ("result", "exact", "error"),
    [
        (1, 1 + EPS / 2, 0.5),
        (4 + 8 * EPS, 4, 2),
        (0, 2**-24, 1),  # subnormal
        (math.inf, 1e6, 0),
        (math.nan, math.nan, 0),
        (math.inf, 1, math.inf),
        (math.nan, 1, math.inf),
        (1, math.nan, math.inf),
    ],
)
def test_errors_count_the_last_place_of_the_exact_value(result, exact, error):
    results = torch.tensor([result], dtype=torch.float16)
    assert ulps.largest_error(results, torch.tensor([exact], dtype=torch.float64)) == error


def test_a_worse_op_fails_the_command_and_is_written_to_a_new_folder(tmp_path, monkeypatch):
    wrong = ulps.Op("mul", 2, torch.mul, lambda a, b: a * math.nan)
    monkeypatch.setattr(ulps, "OPS", [ulps.OPS[0], wrong])
    monkeypatch.setattr(ulps, "RANDOM_INPUTS", 64)
    path = tmp_path / "new" / "ulps.json"
    with pytest.raises(SystemExit, match="less accurate than torch: mul of float16"):
        ulps.main(["--device", "cpu", "--json", str(path)])
    errors = {row["op"]: row["singe"] for row in json.loads(path.read_text())}
    assert errors["add"] <= 0.5
    assert errors["mul"] is None


def test_an_unknown_device_is_refused(capsys):
    with pytest.raises(SystemExit):
        ulps.main(["--device", "gpu"])
    assert "expected cpu, cuda or cuda:N, got 'gpu'" in capsys.readouterr().err
