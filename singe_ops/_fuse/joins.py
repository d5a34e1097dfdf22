"""Writes `stack` and `cat` as nodes, and finds the parts that a tensor is a join of."""

import functools
import operator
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


def partition(graph: Graph, whole: Node, kind: str, dim: int) -> list[Node]:
    """The slices or selections of `whole` along `dim`, if several of them cover it in order."""
    shapes = graph.shapes
    views = [x for x in dict.fromkeys(graph.views_of(whole)) if x.is_view(kind)]
    parts = [x for x in views if shapes.parameters(x.view)[0] == dim]
    if len(parts) < 2:
        return []
    size = shapes.of(whole)[dim]
    lasts = [shapes.parameters(part.view)[-1] for part in parts]  # indices, or steps
    if kind == "select":
        return parts if are_equal([*lasts, size], range(len(parts) + 1)) else []
    starts, ends = zip(*map(shapes.bounds, parts), strict=True)
    is_dense = are_equal(lasts, [1] * len(parts)) and all(map(operator.le, starts, ends))
    return parts if is_dense and are_equal([*starts, size], [0, *ends]) else []


def restacked(graph: Graph, whole: Node, dim: int, sizes: Sequence[Any]) -> Node | None:
    """`whole.unflatten(dim, sizes)` as a stack of its slices, if the function takes those anyway.

    Its gradient is then one join of theirs, with no second gradient to add, as in rope.
    """
    parts = partition(graph, whole, "slice", dim) if whole.is_in_memory and len(sizes) == 2 else []
    fits = 0 < len(parts) <= _MOST_CHOSEN and are_equal([len(parts)], sizes[:1])
    return stack(graph, parts, dim) if fits and _have_one_shape(graph, parts) else None


def _promoted(graph: Graph, tensors: Sequence[Node]) -> list[Node]:
    require(bool(tensors), "at least one tensor to join")
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in tensors))
    return [part if part.dtype == dtype else graph.cast(part, dtype) for part in tensors]


def _have_one_shape(graph: Graph, parts: list[Node]) -> bool:
    return all(are_equal(graph.shapes.of(part), graph.shapes.of(parts[0])) for part in parts[1:])
