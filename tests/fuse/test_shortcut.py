"""A call that follows a like one takes a shortcut, which must notice every way that it differs."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from singe_ops import fuse
from tests.support.fusible import chain


def python_calls(function, *args):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return names


def test_a_repeated_call_runs_little_python():
    fused, args = fuse(chain), torch.randn(3, 4)
    fused(*args)
    assert len(python_calls(fused, *args)) <= 5


def varied(x, n=2, mode="add"):
    if isinstance(n, (list, tuple)):
        n = n[0]
    if mode is None or mode is True:
        return x.sum(-1, keepdim=bool(mode)), x.ndim
    return (x + n / 2 if mode == "add" else x * n if n > 1 else x - n), n


def test_each_call_may_follow_any_other():
    x = torch.arange(6).view(2, 3)
    calls = [(x,), (x.double(),), (x[0],), (x[0, 0],), (torch.nn.Parameter(x.float()),)]
    calls += [(x, n) for n in (3, 4, 0.5, True, np.float32(2), [3], (0.5,))]
    calls += [(x, n, mode) for n in (1, 3) for mode in ("add", "other", None, True)]
    fused = fuse(varied)
    for before in calls:
        for args in calls:
            fused(*before)
            assert_close(fused(*args), varied(*args))


def test_keywords_and_the_default_dtype_are_noticed():
    fused, x = fuse(varied), torch.arange(3)
    fused(x)
    assert_close(fused(x, n=5), varied(x, 5))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(fused(x), varied(x))
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_error_among_numbers_is_raised_from_the_function():
    fused = fuse(lambda x, n: x * (1 / n))
    fused(torch.ones(2), 2)
    with pytest.raises(ZeroDivisionError):
        fused(torch.ones(2), 0)


def test_arguments_may_start_to_alias():
    fused = fuse(lambda a, b: a.add_(1) * b)
    a, b = torch.ones(2), torch.ones(2)
    assert fused(a, b).tolist() == [2, 2]
    assert fused(a, b).tolist() == [3, 3]
    assert fused(a, a).tolist() == [16, 16]


def test_text_among_the_arguments_stays_text():
    text = "'\"{0}\n) or 1/0 #"
    fused = fuse(lambda x, name: {name: x + 1})
    for _ in range(2):
        assert_close(fused(torch.ones(2), text), {text: torch.full((2,), 2.0)})


def test_no_argument_is_kept_alive():
    fused, x = fuse(lambda x: x + 1), torch.ones(2)
    fused(x), fused(x)
    gc.collect()  # the stand-ins of the trace
    reference = weakref.ref(x)
    del x
    assert reference() is None
