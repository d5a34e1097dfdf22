"""A reduction along a sharded dim sends each rank's share of the result, and never its input."""

import math

import pytest
import torch

import singe_ops
from tests.table import op_named
from tests.torch_integration.distributed.ranks import on_each_rank
from tests.torch_integration.distributed.tensors import (
    S0,
    S1,
    P,
    R,
    assert_gradients,
    assert_whole,
    communicating,
    spread,
)


@pytest.mark.parametrize("name", ["sum", "mean", "nansum", "sum_square"])
@pytest.mark.parametrize("dim", [None, 1, (0, 1)], ids=str)
@on_each_rank
def test_a_sum_over_uneven_shards_stays_partial(mesh, name, dim):
    op, x = op_named(name), torch.randn(2, 7, 3)
    with communicating():
        result = op.function(spread(x, mesh, S1), dim)
    assert result.placements == (P,)
    assert_whole(result, op.reference(x, dim))


@pytest.mark.parametrize("name", ["prod", "amax", "logsumexp", "vector_norm_2", "any", "all"])
@on_each_rank
def test_other_reductions_gather_their_shares(mesh, name):
    op, x = op_named(name), torch.randn(4, 101)
    x[0, 0], x[1, -1], x[2, :51], x[3, 51:] = math.nan, math.nan, -math.inf, 0
    with communicating(all_gather=1) as sent:
        result = op.function(spread(x, mesh, S1), dim=1)
    assert (result.placements, sent) == ((R,), [4])
    assert_whole(result, op.reference(x, dim=1))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("special", [9, -9, math.nan])
@on_each_rank
def test_a_search_finds_the_first_position_in_the_whole(mesh, name, dim, special):
    x = torch.randn(5, 7)
    x[1, 5] = x[2, 0] = x[2, 6] = x[4, 5] = special  # the first of all is on the second rank
    with communicating(all_gather=0 if dim == 0 else 2):
        result = getattr(singe_ops, name)(spread(x, mesh, S1), dim)
    assert_whole(result, getattr(torch, name)(x, dim))


@on_each_rank
def test_the_gradient_of_logsumexp_stays_sharded(mesh):
    whole = torch.randn(3, 101, requires_grad=True)
    x = spread(whole, mesh, S1)
    result, expected = singe_ops.logsumexp(x, 1), whole.logsumexp(1)
    assert assert_gradients([result], [x], [expected], [whole]) == [S1]


@pytest.mark.parametrize(
    ("name", "collectives"),
    [
        ("amax", {"all_reduce": 1}),
        ("amin", {"all_reduce": 1}),
        ("prod", {"all_reduce": 2, "all_gather": 1}),
        ("vector_norm_2", {}),
    ],
)
@on_each_rank
def test_a_gradient_sends_only_each_ranks_share(mesh, name, collectives):
    op, whole = op_named(name), 1 + torch.rand(3, 101, dtype=torch.float64) / 8
    whole[0, [0, -1]], whole[1, [0, -1]] = 2, 0  # ties and zeros on both ranks
    x = spread(whole.requires_grad_(), mesh, S1)
    result, seed = op.function(x, dim=1), torch.randn(3, dtype=torch.float64)
    with communicating(**collectives) as sent:
        (gradient,) = torch.autograd.grad(result, x, spread(seed, mesh, R))
    assert gradient.placements == (S1,)
    assert set(sent) <= {3}
    assert_whole(gradient, *torch.autograd.grad(op.function(whole, dim=1), whole, seed))


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "amax", "argmin", "logsumexp"])
@on_each_rank
def test_a_rank_may_hold_nothing(mesh, name):
    op, x = op_named(name), torch.randn(1, 3)
    assert_whole(op.function(spread(x, mesh, S0), 0), op.reference(x, 0))


@on_each_rank
def test_a_sum_of_bools_is_no_partial_sum(mesh):
    x = spread(torch.ones(6, dtype=torch.bool), mesh, S0)
    assert singe_ops.sum(x, dtype=torch.bool).full_tensor().view(torch.uint8) == 1
