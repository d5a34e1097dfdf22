"""Writes `stack` and `cat` as nodes, and finds the parts that a tensor is a join of."""

import functools
import math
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

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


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
        if len(parts) == 2:
            parts = [_with_halves_as_rows(graph, part, dim) for part in parts]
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


def _with_halves_as_rows(graph: Graph, part: Node, dim: int) -> Node:
    """`part`, with each half of a tensor picked from the whole, as a row of two along a new dim.

    The whole is then the program's one input, and its gradient takes one pass, as in rope.
    That is a third of the time, for a forward pass that is a little slower.
    """
    picks = {}
    for source in part.shaped_sources:
        if not (source.is_view("slice") and source.is_in_memory and source.rank == part.rank):
            continue
        whole = source.arguments[0]
        is_trained = (
            whole.dtype.itemsize > 1
            and not whole.dtype.is_complex
            and graph.ask(whole, _REQUIRES_GRAD)
        )
        halves = partition(graph, whole, "slice", dim) if is_trained else []
        if len(halves) == 2 and source in halves and _have_one_shape(graph, [part, *halves]):
            rows = graph.view(whole, graph.describe("unflatten", dim, 2, -1))
            picks[source] = _pick(graph, rows, dim, halves.index(source))
    return graph.recomputed(part, picks) if picks else part


def _pick(graph: Graph, rows: Node, dim: int, position: int) -> Node:
    """`rows.select(dim, position)`, by reductions."""
    along = dim - (rows.rank or 0)
    is_picked = graph.apply("eq", graph.iota(2, along, rows), position)
    total, exact = (
        graph.reduce(name, [graph.apply("where", is_picked, rows, neutral)], (along,), True)
        for name, neutral in (("sum", 0), ("amax", -math.inf))
    )
    # The sum has the right gradient, but turns -0.0 into 0.0.
    exact = graph.apply("detach", exact)
    zero = graph.apply("where", graph.apply("eq", exact, 0), graph.apply("neg", exact), 0)
    picked = graph.apply("neg", graph.apply("sub", zero, total))
    return graph.view(picked, graph.describe("squeeze", dim))


def _promoted(graph: Graph, tensors: Sequence[Node]) -> list[Node]:
    require(bool(tensors), "at least one tensor to join")
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in tensors))
    return [part if part.dtype == dtype else graph.cast(part, dtype) for part in tensors]


def _have_one_shape(graph: Graph, parts: list[Node]) -> bool:
    return all(are_equal(graph.shapes.of(part), graph.shapes.of(parts[0])) for part in parts[1:])
