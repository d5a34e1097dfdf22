"""The optimizer's benchmark, on a tiny model."""

import math

import pytest

from benchmarks.optimizer import adamw
from benchmarks.optimizer.__main__ import checked_steps


def test_the_parameters_are_those_of_gpt2():
    shapes = adamw.gpt2_shapes()
    assert (len(shapes), sum(map(math.prod, shapes))) == (148, 124_439_808)


def test_only_a_step_that_agrees_with_torch_is_timed(monkeypatch):
    shapes = adamw.gpt2_shapes(width=4, layers=1)
    assert list(checked_steps(shapes, "cpu")) == ["singe", "torch"]
    monkeypatch.setattr(adamw.AdamW, "step", lambda self: None)
    with pytest.raises(AssertionError, match="not close"):
        checked_steps(shapes, "cpu")
