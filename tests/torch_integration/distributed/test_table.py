"""Every row of the op table is right on any placements, and has a way to run without talk."""

import itertools
import random

import pytest
import torch
from torch.distributed.tensor import Shard

from tests.support.compare import about
from tests.table import OPS, elementwise, op_named
from tests.table.leaves import smooth_samples, without_nans
from tests.torch_integration.distributed.ranks import on_each_rank
from tests.torch_integration.distributed.tensors import (
    R,
    Traffic,
    assert_whole,
    placements_for,
    spread,
)


def each_label(condition=lambda op: True):
    return pytest.mark.parametrize("label", [op.label for op in OPS if condition(op)])


def placings(op, tensors, most):
    """Some ways to place each tensor, the same on both ranks. Elementwise ops share one rule."""
    ways = list(itertools.product(*map(placements_for, tensors)))
    count = 1 if op in elementwise.OPS else most
    chance = random.Random(f"{op} {[tensor.shape for tensor in tensors]}")
    return chance.sample(ways, min(count, len(ways)))


def spread_sample(sample, mesh, placements):
    pairs = zip(sample.tensors, placements, strict=True)
    return sample.with_tensors([spread(x, mesh, placement) for x, placement in pairs])


def differentiated(op, sample):
    """The floating tensors of a call as leaves, and its outcome."""
    leaves = [x.requires_grad_() for x in sample.tensors if x.is_floating_point()]
    return leaves, op.outcome(op.function, sample.map(torch.clone) if op.updates else sample)


@each_label()
@on_each_rank
def test_values(mesh, label):
    op = op_named(label)
    for sample in op.samples():
        expected = op.expected(sample)
        for placements in placings(op, sample.tensors, most=3):
            given = spread_sample(sample, mesh, placements)
            before = [x.placements for x in given.tensors]
            with about(f"{sample} as {placements}"):
                for actual, wanted in zip(op.outcome(op.function, given), expected, strict=True):
                    assert_whole(actual, wanted)
                assert [x.placements for x in given.tensors] == before


@each_label(lambda op: op.has_out)
@on_each_rank
def test_out_keeps_its_placements(mesh, label):
    op = op_named(label)
    for sample in op.samples()[:: 3 if op in elementwise.OPS else 1]:
        (expected,) = op.expected(sample)
        for *placements, of_out in placings(op, [*sample.tensors, expected], most=1):
            out = spread(torch.ones_like(expected), mesh, of_out)
            with about(f"{sample} as {placements} into {of_out}"):
                assert spread_sample(sample, mesh, placements).apply(op.function, out=out) is out
                assert out.placements == (of_out,)
                assert_whole(out, expected)


def slope_of_reference(op, sample, directions, weights, step=1e-6):
    def loss(distance):
        remaining = iter(directions)
        moved = sample.map(lambda x: x + distance * next(remaining) if x.is_floating_point() else x)
        return sum((y * w).sum() for y, w in zip(op.expected(moved), weights, strict=True))

    return (loss(step) - loss(-step)) / (2 * step)


@each_label(lambda op: op.differentiable)
@on_each_rank
def test_gradients_agree_with_finite_differences(mesh, label):
    op = op_named(label)
    # torch's views, which derivatives call, may fail on an empty or a 0-d DTensor.
    samples = [
        s for s in smooth_samples(op) if s.tensors[0].dim() and all(map(torch.numel, s.tensors))
    ]
    for sample in samples[:: 4 if op in elementwise.OPS else 2]:
        sample = without_nans(sample).map(lambda x: x.double() if x.is_floating_point() else x)
        floats = [x for x in sample.tensors if x.is_floating_point()]
        directions = [torch.randn_like(x) * (x != 0) for x in floats]  # a condition stays false
        weights = [torch.randn_like(result) for result in op.expected(sample)]
        expected = slope_of_reference(op, sample, directions, weights)
        count = len(sample.tensors)
        for placements in placings(op, sample.tensors + weights, most=1):
            with about(f"{sample} and its seeds as {placements}"):
                leaves, results = differentiated(
                    op, spread_sample(sample, mesh, placements[:count])
                )
                seeds = [
                    spread(w, mesh, p) for w, p in zip(weights, placements[count:], strict=True)
                ]
                torch.autograd.backward(results, seeds)
                pairs = zip((leaf.grad for leaf in leaves), directions, strict=True)
                slope = sum(
                    (gradient.full_tensor() * way).sum()
                    for gradient, way in pairs
                    if gradient is not None
                )
                torch.testing.assert_close(slope, expected, rtol=1e-5, atol=1e-5)


@each_label()
@on_each_rank
def test_some_dim_is_sharded_without_collectives(mesh, label):
    """Forward and backward. An op that has no rule fails here."""
    op = op_named(label)
    sample = op.samples()[0]
    rank = sample.tensors[0].dim()

    def is_free(dim):
        placements = [Shard(dim) if x.dim() == rank else R for x in sample.tensors]
        given = spread_sample(sample, mesh, placements)
        with Traffic() as traffic:
            if op.differentiable:
                leaves, results = differentiated(op, given)
                torch.autograd.grad(results, leaves, [result.detach() for result in results])
            else:
                op.outcome(op.function, given)
        return not traffic.sent

    assert any(map(is_free, range(rank)))
