"""Writes `stack` and `cat` as nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from singe_ops._fuse.errors import require
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.shapes import are_equal, wrapped

# A choice among parts computes every one of them for each element, so more are concatenated.
_MOST_CHOSEN = 4


def stack(graph: Graph, tensors: Sequence[Node], dim: Any = 0) -> Node:
    parts = _promoted(graph, tensors)
    dim = wrapped(dim, (parts[0].rank or 0) + 1)
    require(_have_one_shape(graph, parts), "the tensors of a stack to have one shape")
    parts = [graph.view(part, graph.describe("unsqueeze", dim)) for part in parts]
    if len(parts) > _MOST_CHOSEN:
        return graph.step(graph.describe("concat", dim), parts)
    position = graph.iota(len(parts), dim - (parts[0].rank or 0), parts[0])
    result = parts[0]
    for index, part in enumerate(parts[1:], 1):
        result = graph.apply("where", graph.apply("eq", position, index), part, result)
    return result


def cat(graph: Graph, tensors: Sequence[Node], dim: Any = 0) -> Node:
    parts = _promoted(graph, tensors)
    rank = max(part.rank or 0 for part in parts)
    # Torch passes over an empty vector.
    parts = [x for x in parts if x.rank == rank or not are_equal(graph.shapes.of(x), [0])]
    fits = rank > 0 and all(part.rank == rank for part in parts)
    require(fits, "the tensors of a `cat` to have as many dims each, and at least one")
    dim = wrapped(dim, rank)
    if len(parts) <= _MOST_CHOSEN and _have_one_shape(graph, parts):
        return graph.view(stack(graph, parts, dim), graph.describe("flatten", dim, dim + 1))
    return graph.step(graph.describe("concat", dim), parts)


def _promoted(graph: Graph, tensors: Sequence[Node]) -> list[Node]:
    require(bool(tensors), "at least one tensor to join")
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in tensors))
    return [part if part.dtype == dtype else graph.cast(part, dtype) for part in tensors]


def _have_one_shape(graph: Graph, parts: list[Node]) -> bool:
    return all(are_equal(graph.shapes.of(part), graph.shapes.of(parts[0])) for part in parts[1:])
