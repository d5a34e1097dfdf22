"""Writes `stack` and `cat` as nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.shapes import are_equal, wrapped

# A choice among parts computes every one of them for each element, so more are concatenated.
_MOST_CHOSEN = 4


def stack(graph: Graph, tensors: Sequence[Node], dim: Any = 0) -> Node:
    parts = _promoted(graph, tensors)
    dim = wrapped(dim, (parts[0].rank or 0) + 1)
    if not _have_one_shape(graph, parts):
        refuse("expected the tensors of a stack to have one shape", RuntimeError)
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
    if not parts[0].rank or any(part.rank != parts[0].rank for part in parts):
        refuse("cannot fuse `cat` of tensors that differ in their number of dims, or have none")
    dim = wrapped(dim, parts[0].rank)
    if len(parts) <= _MOST_CHOSEN and _have_one_shape(graph, parts):
        return graph.view(stack(graph, parts, dim), graph.describe("flatten", dim, dim + 1))
    return graph.step(graph.describe("concat", dim), parts)


def _promoted(graph: Graph, tensors: Sequence[Node]) -> list[Node]:
    if not tensors:
        refuse("expected at least one tensor to join", RuntimeError)
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in tensors))
    return [part if part.dtype == dtype else graph.cast(part, dtype) for part in tensors]


def _have_one_shape(graph: Graph, parts: list[Node]) -> bool:
    return all(are_equal(graph.shapes.of(part), graph.shapes.of(parts[0])) for part in parts[1:])
