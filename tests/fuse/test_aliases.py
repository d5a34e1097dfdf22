"""An update is seen through every name of its memory, or refused before anything is written."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from singe_ops import fuse


def first_(a, b):
    a.add_(1)
    return a * b


def both_(a, b):
    a.add_(1)
    b.mul_(3)
    return a - 2 * b


SAME_ELEMENTS = [
    lambda x: (x.view(1, 4), x),
    lambda x: (x, x.view(1, 1, 4)),
    lambda x: (x.view(4, 1), x.view(1, 4).t()),
    lambda x: (x[:1], x[::2][:1]),
]
OVERLAPPING = [
    lambda x: (x[1:], x[:-1]),
    lambda x: (x, x[:1]),
    lambda x: (x, x[2]),
    lambda x: (x.view(2, 2), x.view(2, 2).t()),
    lambda x: (x.view(4, 1), x),
]


@pytest.mark.parametrize("function", [first_, both_])
@pytest.mark.parametrize("views", [*SAME_ELEMENTS, lambda x: (x[::2], x[1::2])])
def test_values(function, views, device):
    fused = fuse(function)
    fused(*(view.clone() for view in views(torch.ones(4, device=device))))

    def outcome(function):
        x = torch.arange(1.0, 5, device=device)
        return function(*views(x)), x

    assert_close(outcome(fused), outcome(function))


@pytest.mark.parametrize("views", [*SAME_ELEMENTS, lambda x: (x[::2], x[1::2])])
def test_gradients(views):
    def outcome(function):
        leaf = torch.arange(1.0, 5, requires_grad=True)
        x = leaf.clone()
        result = function(*views(x))
        return result, x, torch.autograd.grad(result.sum() + x.sum(), leaf)

    assert_close(outcome(fuse(both_)), outcome(both_))


@pytest.mark.parametrize("function", [first_, both_])
@pytest.mark.parametrize("views", OVERLAPPING)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_any_other_overlap_writes_nothing(function, views, requires_grad):
    x = torch.ones(4, requires_grad=requires_grad).clone()
    with pytest.raises(RuntimeError, match="overlap"):
        fuse(function)(*views(x))
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("function", "views"),
    [
        (first_, lambda x: (x, x.view(torch.int32))),
        (first_, lambda x: (x, x.detach())),
    ],
)
def test_the_same_memory_under_another_meaning_writes_nothing(function, views):
    x = torch.ones(4, requires_grad=True).clone()
    with pytest.raises(RuntimeError, match="overlap"):
        fuse(function)(*views(x))
    assert x.tolist() == [1] * 4


def test_a_result_may_have_fewer_dims_than_the_alias_that_is_updated():
    x = torch.ones(4)
    assert fuse(lambda a, b: (a.add_(1), b * 2))(x.view(1, 4), x)[1].tolist() == [4] * 4


def test_memory_that_two_storages_share():
    memory = np.ones(4, dtype=np.float32)
    assert fuse(first_)(torch.from_numpy(memory), torch.from_numpy(memory)).tolist() == [4] * 4


def test_under_vmap():
    x = torch.ones(3, 4)
    assert_close(torch.vmap(lambda x: fuse(first_)(x, x[:]))(x), torch.full((3, 4), 4.0))
    with pytest.raises(RuntimeError, match="overlap"):
        torch.vmap(lambda x: fuse(first_)(x[1:], x[:-1]))(x)
    assert x.unique().tolist() == [2]


@pytest.mark.usefixtures("fresh_compiler")
def test_under_compile():
    fused = fuse(first_)
    compiled = torch.compile(lambda x: fused(x.view(1, 4), x), fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(4)).tolist() == [[4] * 4]


def test_each_view_is_returned_as_itself():
    x = torch.ones(4)
    view = x[:]
    a, b = fuse(lambda a, b: (a.add_(1), b))(x, view)
    assert a is x
    assert b is view
