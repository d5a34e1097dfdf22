"""Writes indexing by tensors as the one gather of programs, `take_along_dim`, between views."""

from collections.abc import Callable
from typing import Any

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.numbers import pinned
from singe_ops._fuse.shapes import wrapped
from singe_ops._fuse.views import VIEWS
from singe_ops._program.graph import dtype_name


def _viewed(graph: Graph, name: str, a: Node, *parameters: Any) -> Node:
    views: Any = VIEWS[name](graph, a, *parameters)
    return graph.view(a, *views)


def _require_indices(index: Node) -> None:
    if index.dtype in (torch.bool, torch.uint8):
        refuse("cannot fuse indexing by a mask, whose values decide a size; use torch.where")
    if index.dtype not in (torch.int32, torch.int64):
        refuse(f"expected int32 or int64 indices, but got {dtype_name(index.dtype)}", IndexError)


def _take(graph: Graph, operation: str, a: Node, dim: int, index: Node) -> Node:
    """`a` with the dims of `index` in the place of `dim`."""
    _require_indices(index)
    if not index.rank:
        taken = _take(graph, operation, a, dim, _viewed(graph, "unsqueeze", index, 0))
        return graph.view(taken, graph.describe("squeeze", dim))
    after = (a.rank or 0) - dim - 1
    for _ in range(index.rank - 1 if dim else 0):
        a = _viewed(graph, "unsqueeze", a, dim)
    for _ in range(after):
        index = _viewed(graph, "unsqueeze", index, -1)
    return graph.gather(operation, a, index, -1 - after)


def _index(graph: Graph, a: Node, index: Any) -> Node:
    items = list(index) if isinstance(index, tuple) else [index]
    indices = [item for item in items if isinstance(item, Node)]
    for one in indices:
        _require_indices(one)
    skipped = (a.rank or 0) - sum(item is not None and item is not ... for item in items)
    dims, dim = [], 0
    for item in items:
        dims += [dim] if isinstance(item, Node) else []
        dim += skipped if item is ... else not isinstance(item, int)
    basic = tuple(slice(None) if isinstance(item, Node) else item for item in items)
    a = _viewed(graph, "__getitem__", a, basic)
    # Torch takes a 0-d index for an integer, which has no say in where the others' dims go.
    wide = [at for at, one in enumerate(indices) if one.rank] or [0]
    first = dims[wide[0]] - wide[0]
    if len(indices) == 1:
        return _take(graph, "index", a, first, indices[0])
    flat = _flat_index(graph, indices, [graph.shapes.of(a)[dim] for dim in dims])
    if dims[wide[-1]] - wide[-1] > first:  # torch puts the dims of indices that lie apart first
        first = 0
    if dims != (together := list(range(first, first + len(dims)))):
        a = _viewed(graph, "movedim", a, dims, together)
    a = _viewed(graph, "flatten", a, first, first + len(dims) - 1)
    return _take(graph, "gather", a, first, flat)


def _flat_index(graph: Graph, indices: list[Node], sizes: list[Any]) -> Node:
    """-1 where any of them is out of range, so that the gather fails."""
    apply = graph.apply
    flat, is_valid = graph.node(0), graph.node(True)
    for index, size in zip(indices, sizes, strict=True):
        index = graph.convert(index, torch.int64)
        index = apply("where", apply("lt", index, 0), apply("add", index, size), index)
        is_inside = apply("logical_and", apply("ge", index, 0), apply("lt", index, size))
        is_valid = apply("logical_and", is_valid, is_inside)
        flat = apply("add", apply("mul", flat, size), index)
    return apply("where", is_valid, flat, -1)


def _index_select(graph: Graph, a: Node, dim: Any, index: Node) -> Node:
    if (index.rank or 0) > 1:
        refuse(f"expected an index of one dim, but got {index.rank}", IndexError)
    table, index = _viewed(graph, "flatten", a, 0, 0), _viewed(graph, "flatten", index)
    result = _take(graph, "gather", table, wrapped(dim, a.rank or 0), index)
    return result if a.rank else _viewed(graph, "reshape", result, ())


def _gather(graph: Graph, a: Node, dim: Any, index: Node) -> Node:
    _require_indices(index)
    table, positions = (_viewed(graph, "flatten", x, 0, 0) for x in (a, index))
    rank, shapes = table.rank or 0, graph.shapes
    if positions.rank != rank:
        refuse("expected the index to have as many dims as the input", RuntimeError)
    dim = wrapped(dim, rank)
    for other, size in enumerate(shapes.of(positions)):
        if other != dim and size != shapes.of(table)[other]:
            table = _viewed(graph, "narrow", table, other, 0, size)
    result = graph.gather("gather", table, positions, dim - rank)
    return result if index.rank else graph.view(result, graph.describe("squeeze", 0))


def _take_along_dim(graph: Graph, a: Node, indices: Node, dim: Any = None) -> Node:
    if pinned(dim) is None or not (a.rank or indices.rank):
        flat = _take(graph, "index", _viewed(graph, "flatten", a), 0, indices)
        return _viewed(graph, "flatten", flat) if pinned(dim) is None else flat
    _require_indices(indices)
    if a.rank != indices.rank:
        refuse("expected the indices to have as many dims as the input", RuntimeError)
    return graph.gather("index", a, indices, wrapped(dim, a.rank or 0) - (a.rank or 0))


def _embedding(
    graph: Graph,
    a: Node,
    c: Node,
    *,
    padding_idx: Any,
    max_norm: Any,
    norm_type: Any,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Node:
    if max_norm is not None or scale_grad_by_freq or sparse:
        refuse("cannot fuse `embedding` with max_norm, scale_grad_by_freq or sparse")
    if c.rank != 2:
        refuse(f"expected a weight of two dims, but got {c.rank}", RuntimeError)
    rows = _take(graph, "gather", c, 0, a)
    if padding_idx is None:
        return rows
    count = graph.shapes.of(c)[0]
    if not -count <= padding_idx < count:
        refuse("expected padding_idx to be a row of the weight", AssertionError)
    is_padding = graph.apply("eq", _viewed(graph, "unsqueeze", a, -1), padding_idx % count)
    return graph.apply("where", is_padding, graph.apply("detach", rows), rows)


GATHERS: dict[str, Callable[..., Node]] = {
    "__getitem__": _index,
    "index_select": _index_select,
    "gather": _gather,
    "take_along_dim": _take_along_dim,
    "take": lambda graph, a, index: _take(graph, "index", _viewed(graph, "flatten", a), 0, index),
    "embedding": _embedding,
}
