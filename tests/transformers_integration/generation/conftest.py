import pytest

from singe_ops._transformers.generation import cache, decoder


@pytest.fixture
def captures(monkeypatch):
    """Lists each decoder as it captures a graph, or would on a GPU."""

    def run_and_capture(self, model):
        seen.append(id(self))
        return original(self, model)

    seen, original = [], decoder.Decoder._run_and_capture
    monkeypatch.setattr(decoder.Decoder, "_run_and_capture", run_and_capture)
    return seen


@pytest.fixture
def small_caches(monkeypatch):
    """Makes caches that a few tokens outgrow."""
    for name in ("_MIN_ROOM", "_MAX_SHARE", "_CAPACITY_MULTIPLE"):
        monkeypatch.setattr(cache, name, 4)
