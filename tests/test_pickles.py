"""What an earlier release pickled still loads, wherever its classes have moved since."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from tests.fixtures import op_functions
from tests.fixtures.public_objects import PICKLE, objects


@pytest.fixture
def stored():
    return pickle.loads(PICKLE.read_bytes())


def test_a_stored_norm_gives_its_values(stored):
    x, new = torch.randn(3, 2), objects()["norm"]
    assert type(stored["norm"]) is type(new)
    assert_close(stored["norm"](x), new(x))


def test_a_stored_cache_goes_on(stored):
    k, v = torch.randn(2, 1, 1, 1, 2)
    assert_close(stored["cache"].update(k, v), objects()["cache"].update(k, v))


def test_stored_functions_are_the_ops():
    assert pickle.loads(op_functions.PICKLE.read_bytes()) == op_functions.FUNCTIONS


def test_a_stored_report_is_equal(stored):
    assert stored["report"] == objects()["report"]
