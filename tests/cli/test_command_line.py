"""`python -m singe_ops demo`, `info` and `clear-cache`."""

import runpy

import pytest
import torch

import singe_ops
from singe_ops import _native
from singe_ops._native import cache
from tests.support.nvrtc import needs_nvrtc, new_kernel


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command with its cache in `tmp_path`, and returns what it prints."""
    monkeypatch.setenv("SINGE_CACHE_DIR", str(tmp_path))

    def run(name):
        monkeypatch.setattr("sys.argv", ["singe_ops", name])
        runpy.run_module("singe_ops", run_name="__main__")
        return capsys.readouterr().out

    return run


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def test_the_demo_shows_the_three_ways_in(command):
    rows = command("demo").splitlines()[-4:]
    ways = [row.split()[0] for row in rows]
    assert ways == ["patch:", "patch:", "fuse:", "torch.ops.singe.repeat_kv"]


def test_the_demo_fails_when_a_result_is_wrong(command, monkeypatch):
    monkeypatch.setattr("singe_ops._cli.demo._patched", lambda *setup: [])
    monkeypatch.setattr(singe_ops, "fuse", lambda function: lambda *args: -function(*args))
    with pytest.raises(SystemExit, match="differ"):
        command("demo")


def test_info_reports_on_the_installation(command, tmp_path):
    write(tmp_path, {"libraries/libsinge-1.singe": bytes(3 << 20), "notes": bytes(1 << 20)})
    rows = dict(line.split(maxsplit=1) for line in command("info").splitlines())
    assert (rows["torch"], rows["library"]) == (torch.__version__, str(_native.LIBRARY))
    assert ("sm_" in rows["GPU"]) == torch.cuda.is_available()
    assert rows["NVRTC"].startswith(torch.version.cuda or "none")
    assert rows["cache"] == f"{tmp_path}, 3.0 MiB"
    assert rows["self-test"].startswith("passed")


def test_info_fails_when_an_op_is_wrong(command, monkeypatch, capsys):
    monkeypatch.setattr(singe_ops, "add", singe_ops.sub)
    with pytest.raises(SystemExit, match=r"^add: "):
        command("info")
    assert "FAILED" in capsys.readouterr().out


def test_clearing_removes_only_what_singe_put_there(command, tmp_path):
    ours = {
        "kernels/123.singe": bytes(1 << 20),
        "kernels/456": b"NVRTC 1300",
        "libraries/libsinge-1.singe": bytes(1 << 20),
        "libraries/build-1.singe/ops/pad.o": b"",
    }
    theirs = dict.fromkeys(["notes", "kernels/789", "kernels/a/b.singe", "libraries/c.so"], b"mine")
    write(tmp_path, ours | theirs)
    assert command("clear-cache") == "Removed 2.0 MiB from the cache.\n"
    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {tmp_path / name for name in theirs}


@needs_nvrtc
@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (["SINGE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], "SINGE_CACHE_DIR"),
        (["XDG_CACHE_HOME", "HOME"], "XDG_CACHE_HOME/singe-ops"),
        (["HOME"], "HOME/.cache/singe-ops"),
    ],
)
def test_kernels_are_cleared_from_where_they_go(variables, place, command, tmp_path, monkeypatch):
    for name in cache.PLACES:
        monkeypatch.setenv(name, str(tmp_path / name) if name in variables else "")
    new_kernel().compile()
    (entry,) = (tmp_path / place / "kernels").iterdir()
    command("clear-cache")
    assert not entry.exists()
