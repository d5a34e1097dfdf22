"""Random numbers as a hash of a call's seed, the draw's number and each element's position.

Nothing is stored, since a backward pass computes them again from the seed. The hash is SplitMix64.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.queries import device_of
from singe_ops._program.graph import dtype_name

# As int64, whose products wrap around.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_LAST_SHIFT = 31
_DRAWS_APART = 2**48  # more than a tensor has elements


def uniform(graph: Graph, shape: Sequence[Any], like: Node, dtype: torch.dtype) -> Node:
    """In [0, 1), on the device of `like`."""
    wide = _wide(dtype)
    count = 53 if wide == torch.float64 else 24
    result = graph.apply("mul", graph.convert(_bits(graph, shape, like, count), wide), 2.0**-count)
    if dtype == wide:
        return result
    result = graph.convert(result, dtype)
    return graph.apply("masked_fill", result, graph.apply("eq", result, 1), 0)


def normal(graph: Graph, shape: Sequence[Any], like: Node, dtype: torch.dtype) -> Node:
    """By the Box-Muller transform."""
    apply, wide = graph.apply, _wide(dtype)
    count = 53 if wide == torch.float64 else 31
    positive = apply("add", graph.convert(_bits(graph, shape, like, count), wide), 0.5)
    radius = apply("sqrt", apply("mul", apply("log", apply("mul", positive, 2.0**-count)), -2.0))
    angle = apply("mul", uniform(graph, shape, like, wide), math.tau)
    return graph.convert(apply("mul", radius, apply("cos", angle)), dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    if not dtype.is_floating_point:
        refuse(f"expected a floating-point dtype for random numbers, but got {dtype_name(dtype)}")
    return torch.float64 if dtype == torch.float64 else torch.float32


def _bits(graph: Graph, shape: Sequence[Any], like: Node, count: int) -> Node:
    """A new integer of `count` random bits for each element."""
    apply = graph.apply

    def shifted(x: Node, by: int) -> Node:
        return apply("bitwise_and", apply("bitwise_right_shift", x, by), 2 ** (64 - by) - 1)

    seed, draw = graph.draw(like, device_of(graph, like))
    counter = apply("add", seed, draw * _DRAWS_APART)
    for dim, size in enumerate(shape):
        position = graph.iota(size, dim - len(shape), like)
        if shape[dim + 1 :]:
            position = apply("mul", position, math.prod(shape[dim + 1 :]))
        counter = apply("add", counter, position)
    state = apply("mul", counter, _INCREMENT)
    for shift, factor in _ROUNDS:
        state = apply("mul", apply("bitwise_xor", state, shifted(state, shift)), factor)
    if count > _LAST_SHIFT:  # or it would change none of them
        return shifted(apply("bitwise_xor", state, shifted(state, _LAST_SHIFT)), 64 - count)
    return graph.convert(shifted(state, 64 - count), torch.int32)
