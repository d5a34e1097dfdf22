"""Writes torch's reductions as nodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.numbers import pinned
from singe_ops._fuse.shapes import wrapped
from singe_ops._program.operations import OPERATIONS


def _reduce(
    operation: str,
    parameters: tuple[Node, ...],
    graph: Graph,
    a: Node,
    dim: Any = None,
    keepdim: Any = False,
    *,
    dtype: torch.dtype | None = None,
) -> Node:
    dims = _reduced_dims(operation, pinned(dim), a.rank or 0)
    operand = graph.cast(a, dtype) if dtype else a
    result = graph.reduce(operation, (operand, *parameters), dims, bool(keepdim))
    return graph.convert(result, dtype or result.dtype)


def _reduced_dims(operation: str, dim: Any, rank: int) -> tuple[int, ...]:
    """Counted from the end. A 0-d tensor takes the dims of a 1-D one, and has none to reduce."""
    named = [] if dim is None else list(dim) if isinstance(dim, Sequence) else [dim]
    # In torch, an empty list means no dim to `all` and `any`, and every dim to the others.
    if dim is None or not (named or operation in ("all", "any")):
        return tuple(range(-rank, 0))
    dims = {wrapped(one, rank) - max(rank, 1) for one in named}
    if len(dims) < len(named):
        refuse(f"expected each dim at most once, but got {named}", RuntimeError)
    return tuple(sorted(dims)) if rank else ()


def _norm(graph: Graph, a: Node, ord: Any = 2, *args: Any, **options: Any) -> Node:
    order = 2.0 if isinstance(ord, str) and ord == "fro" else float(ord)
    return _reduce("vector_norm", (graph.order(order),), graph, a, *args, **options)


def _linalg_norm(
    graph: Graph, a: Node, ord: Any = None, dim: Any = None, *args: Any, **options: Any
) -> Node:
    count = len(_reduced_dims("vector_norm", pinned(dim), a.rank or 0))
    require(count in (1, 2) or (ord is None and dim is None), "one or two dims for `linalg.norm`")
    if isinstance(ord, str):
        require(count == 2, "two dims for a matrix norm")
    if count == 2 and ord not in (None, "fro"):
        refuse("cannot fuse a matrix norm other than Frobenius's; call it outside")
    return _norm(graph, a, 2 if ord is None else ord, dim, *args, **options)


def _extreme(name: str, graph: Graph, a: Node, b: Any = None, *args: Any, **options: Any) -> Any:
    if isinstance(b, Node):
        return graph.apply(f"{name}imum", a, b)
    if b is None and not options:
        return _reduce(f"a{name}", (), graph, a)
    return _with_index(name, graph, a, *(() if b is None else (b,)), *args, **options)


def _with_index(name: str, graph: Graph, a: Node, dim: Any, keepdim: Any = False) -> Any:
    """The first extreme gets the whole gradient, where `amax` shares it among ties."""
    dims, kind = _reduced_dims(name, pinned(dim), a.rank or 0), getattr(torch.return_types, name)
    if not dims:
        return kind((a, graph.spread(0, a, torch.int64)))
    length = graph.shapes.of(a)[dims[0]]
    if not length:
        refuse(f"expected the dim of `{name}` to have elements", IndexError)
    a, position = graph.cast(a, a.dtype), graph.iota(length, dims[0], a)
    extreme = graph.reduce(f"a{name}", [graph.apply("detach", a)], dims, True)
    is_extreme = graph.apply("logical_or", graph.apply("eq", a, extreme), graph.apply("isnan", a))
    index = graph.reduce("amin", [graph.apply("where", is_extreme, position, length)], dims, True)
    if a.dtype.is_floating_point:
        chosen = graph.apply("where", graph.apply("eq", position, index), a, 0)
        extreme = graph.reduce("sum", [chosen], dims, True)
    views = [] if keepdim else [graph.describe("squeeze", dims[0] + (a.rank or 0))]
    return kind((graph.view(extreme, *views), graph.view(index, *views)))


REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduce, name, ()) for name, row in OPERATIONS.items() if row.reduces},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **dict.fromkeys(["norm", "vector_norm", "linalg_vector_norm"], _norm),
    "linalg_norm": _linalg_norm,
}
