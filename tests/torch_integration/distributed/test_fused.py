"""Fused functions, and programs that only derivatives or exported models hold."""

import pytest
import torch

import singe_ops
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


def program(*lines, version=1):
    return "\n".join([f"singe-program {version} float32", *lines, ""])


@on_each_rank
def test_each_output_has_its_own_placement(mesh):
    def function(x, column, row):
        return (x * row).tanh(), column.exp(), row * 2, ((x - column) ** 2).mean(0)

    wholes = [torch.randn(shape, requires_grad=True) for shape in [(5, 3), (5, 1), (3,)]]
    leaves = [spread(x, mesh, p) for x, p in zip(wholes, [S0, S0, R], strict=True)]
    with communicating():
        results = singe_ops.fuse(function)(*leaves)
    assert [result.placements for result in results] == [(S0,), (S0,), (R,), (P,)]
    expected = function(*wholes)
    for result, wanted in zip(results, expected, strict=True):
        assert_whole(result, wanted)
    kept = (0, 1, 3)  # the gradient of `row` would be a partial sum plus a whole one
    results, expected = [results[i] for i in kept], [expected[i] for i in kept]
    assert assert_gradients(results, leaves, expected, wholes) == [S0, S0, P]


@pytest.mark.parametrize("reduction", [torch.sum, torch.mean, torch.prod, torch.logsumexp])
@on_each_rank
def test_a_dim_of_size_1_is_reduced_once_beside_a_sharded_one(mesh, reduction):
    def function(x, column):
        return x * column, reduction(column, 1)

    x, column = torch.randn(4, 3), torch.randn(4, 1)
    with communicating():
        results = singe_ops.fuse(function)(spread(x, mesh, S1), spread(column, mesh, R))
    assert [result.placements for result in results] == [(S1,), (R,)]
    for result, wanted in zip(results, function(x, column), strict=True):
        assert_whole(result, wanted)


@on_each_rank
def test_an_optimizer_step_updates_shards(mesh):
    def step(weight, momentum, gradient, rate):
        weight.sub_(rate * momentum.mul_(0.9).add_(gradient))

    wholes = list(torch.randn(3, 5, 4))
    shards = [spread(x, mesh, S0) for x in wholes]
    for rate in (0.1, 0.2):
        with communicating():
            singe_ops.fuse(step)(*shards, rate)
        step(*wholes, rate)
    assert_whole(shards[0], wholes[0])
    assert_whole(shards[1], wholes[1])


FUNCTIONS = {
    "linear": (lambda a, b, c: torch.where(c > 0, a * c.exp() - b / 3, 0).sum(1), P),
    "affine": (lambda a, b, c: a + b + 1, R),
    "with_a_whole_term": (lambda a, b, c: a + b + c, R),
    "product": (lambda a, b, c: a * b, R),
    "divisor": (lambda a, b, c: a + c / b, R),
    "condition": (lambda a, b, c: torch.where(a > 0, b, 0), R),
    "rounded": (lambda a, b, c: (a + b).long().float(), R),
    "maximum": (lambda a, b, c: (a + b).amax(1), R),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@on_each_rank
def test_only_a_linear_function_keeps_sums_partial(mesh, name):
    function, placement = FUNCTIONS[name]
    a, b, c = torch.randn(3, 4, 5)
    result = singe_ops.fuse(function)(spread(a, mesh, P), spread(b, mesh, P), spread(c, mesh, R))
    assert result.placements == (placement,)
    assert_whole(result, function(a, b, c))


@pytest.mark.parametrize("dim", [0, 1, -2, -1])
@on_each_rank
def test_positions_count_in_the_whole_tensor(mesh, dim):
    text = program("%0 = tensor int64", "%1 = position int64", "%2 = add %0 %1", "output %2")
    x = spread(torch.zeros(5, 5, dtype=torch.int64), mesh, S1)
    with communicating(all_gather=dim % 2):
        (result,) = torch.ops.singe.fused(text, [x], [dim])
    assert_whole(result, torch.arange(5).unsqueeze(1 - dim % 2).expand(5, 5))


@on_each_rank
def test_a_row_step_sees_whole_rows(mesh):
    text = program("%0 = tensor float32", "%1 = row_sum %0", "output %1")
    x = torch.randn(3, 5)
    (result,) = torch.ops.singe.fused(text, [spread(x, mesh, S1)], [])
    assert_whole(result, x.sum(1, keepdim=True).expand(3, 5))


@on_each_rank
def test_reductions_in_the_middle_send_only_their_shares(mesh):
    lines = ["%0 = tensor float32", "%1 = mean %0 -1", "%2 = sub %0 %1", "%3 = amax %2 -1"]
    text = program(*lines, "%4 = div %2 %3", "output %4", "output %3 -1", version=2)
    x = torch.randn(3, 101)
    with communicating(all_reduce=1, all_gather=1) as sent:
        scaled, scales = torch.ops.singe.fused(text, [spread(x, mesh, S1)], [])
    assert (scaled.placements, scales.placements, sent) == ((S1,), (R,), [3, 3])
    centered = x - x.mean(1, keepdim=True)
    assert_whole(scales, centered.amax(1))
    assert_whole(scaled, centered / centered.amax(1, keepdim=True))


@on_each_rank
def test_a_gradient_that_adds_up_sums_stays_partial(mesh):
    def function(x, y, weight):
        return x * weight, y * weight

    wholes = [torch.randn(shape, requires_grad=True) for shape in [(5, 6, 4), (5, 1, 4), (4,)]]
    leaves = [spread(x, mesh, p) for x, p in zip(wholes, [S0, S0, R], strict=True)]
    results = singe_ops.fuse(function)(*leaves)
    assert assert_gradients(results, leaves, function(*wholes), wholes) == [S0, S0, P]


@on_each_rank
def test_a_gradient_that_is_constant_along_a_sharded_dim(mesh):
    def function(x, y):
        return (2 * x + y.square()).sum(1)

    wholes = [torch.randn(3, 7, requires_grad=True) for _ in range(2)]
    leaves = [spread(x, mesh, S1) for x in wholes]
    result = singe_ops.fuse(function)(*leaves)
    assert assert_gradients([result], leaves, [function(*wholes)], wholes) == [S1, S1]


@on_each_rank
def test_a_count_stays_partial(mesh):
    x = torch.randn(7)
    result = singe_ops.fuse(lambda x: (x > 0).sum())(spread(x, mesh, S0))
    assert result.placements == (P,)
    assert_whole(result, (x > 0).sum())


@on_each_rank
def test_a_sum_is_truncated_only_when_it_is_whole(mesh):
    text = program("%0 = tensor float32", "reduce sum %0 int64")
    (result,) = torch.ops.singe.fused(text, [spread(torch.full((6,), 0.25), mesh, S0)], [])
    assert_whole(result, torch.tensor(1))


@on_each_rank
def test_a_search_in_a_program_sees_the_whole_dim(mesh):
    x = torch.randn(4, 7)
    result = singe_ops.fuse(lambda x: x.abs().argmax(1))(spread(x, mesh, S1))
    assert_whole(result, x.abs().argmax(1))
