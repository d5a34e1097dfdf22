"""How each of torch's views is written as the few kinds in `steps`, by its name in torch.

A rule takes the graph and then the function's own arguments. It returns the views that lead to the
result, in a list, or a tuple of such lists if there are several results.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from singe_ops._fuse.arguments import number_type, plain_number
from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node, View
from singe_ops._fuse.numbers import Number
from singe_ops._fuse.shapes import wrapped

Views = list[View]


def _rank(a: Node) -> int:
    return a.rank or 0


def integers(given: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    """Sizes or dims, which may come one by one, in a sequence or under a keyword."""
    given = [*given, *named.values()]
    items = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    return list(map(_integer, items))


def _integer(value: Any) -> Any:
    if isinstance(value, (Node, torch.Tensor, list, tuple)):
        refuse("cannot fuse a tensor or a list as a size, as a slice's bound or as an index here")
    if number_type(value) is not int:
        raise TypeError
    return value if isinstance(value, Number) else plain_number(value)


def _index(graph: Graph, a: Node, index: Any) -> Views:
    items = list(index) if isinstance(index, tuple) else [index]
    taken = sum(item is not None and item is not ... for item in items)
    if taken > _rank(a) or sum(item is ... for item in items) > 1:
        refuse(f"too many indices for a tensor of {a.rank} dims", IndexError)
    views, dim = [], 0
    for item in items:
        if item is ...:
            dim += _rank(a) - taken
        elif item is None:
            views.append(graph.describe("unsqueeze", dim))
            dim += 1
        elif isinstance(item, slice):
            parts = [x if x is None else _integer(x) for x in (item.start, item.stop, item.step)]
            if any(part is not None for part in parts):
                step = 1 if parts[2] is None else parts[2]
                if step <= 0:
                    refuse("expected a step greater than zero", ValueError)
                views.append(graph.describe("slice", dim, *parts[:2], step))
            dim += 1
        else:
            views.append(graph.describe("select", dim, _integer(item)))
    return views


def _narrow(graph: Graph, a: Node, dim: Any, start: Any, length: Any) -> Views:
    dim, start, length = wrapped(dim, _rank(a)), _integer(start), _integer(length)
    size = graph.shapes.of(a)[dim]
    start = start + size if start < 0 else start
    if start < 0 or length < 0 or start + length > size:
        refuse("expected `narrow` to stay within its dim", RuntimeError)
    return [graph.describe("slice", dim, start, start + length, 1)]


def _select(graph: Graph, a: Node, dim: Any, index: Any) -> Views:
    return _index(graph, a, (*[slice(None)] * wrapped(dim, _rank(a)), index))


def _squeeze(graph: Graph, a: Node, *dims: Any, **named: Any) -> Views:
    asked = integers(dims, named) if dims or named else range(_rank(a))
    among = sorted({wrapped(dim, _rank(a)) for dim in asked})
    ones = [dim for dim in among if a.rank and graph.shapes.of(a)[dim] == 1]
    return [graph.describe("squeeze", *ones)] if ones else []


def _permute(graph: Graph, a: Node, *dims: Any, **named: Any) -> Views:
    order = [wrapped(dim, _rank(a)) for dim in integers(dims, named)]
    if sorted(order) != list(range(_rank(a))):
        refuse(f"expected each of {a.rank} dims once, but got {order}", RuntimeError)
    return [graph.describe("permute", *order)]


def _transpose(graph: Graph, a: Node, dim0: Any, dim1: Any) -> Views:
    first, second = wrapped(dim0, _rank(a)), wrapped(dim1, _rank(a))
    swapped = {first: second, second: first}
    return _permute(graph, a, [swapped.get(dim, dim) for dim in range(_rank(a))])


def _t(graph: Graph, a: Node) -> Views:
    if _rank(a) > 2:
        refuse(f"expected at most 2 dims for `t`, but got {a.rank}", RuntimeError)
    return _transpose(graph, a, 0, -1)


def _movedim(graph: Graph, a: Node, source: Any, destination: Any) -> Views:
    old, new = ([wrapped(d, _rank(a)) for d in integers([x], {})] for x in (source, destination))
    require(len(set(new)) == len(new) == len(old), "a destination of its own for each dim")
    order = [dim for dim in range(_rank(a)) if dim not in old]
    for position, dim in sorted(zip(new, old, strict=True)):
        order.insert(position, dim)
    return _permute(graph, a, order) if a.rank else []


def _sized(kind: str) -> Callable[..., Views]:
    return lambda graph, a, *sizes, **named: [graph.describe(kind, *integers(sizes, named))]


def _sized_as(kind: str) -> Callable[..., Views]:
    return lambda graph, a, b: [graph.describe(kind, *graph.shapes.of(b))]


def _flatten(graph: Graph, a: Node, start_dim: Any = 0, end_dim: Any = -1) -> Views:
    first, last = wrapped(start_dim, _rank(a)), wrapped(end_dim, _rank(a))
    if first > last:
        refuse("expected start_dim not to come after end_dim", RuntimeError)
    if not a.rank:
        return [graph.describe("unsqueeze", 0)]
    return [graph.describe("flatten", first, last)] if first < last else []


def _unflatten(graph: Graph, a: Node, dim: Any, sizes: Any) -> Views:
    return [graph.describe("unflatten", wrapped(dim, _rank(a)), *integers([sizes], {}))]


def _split(
    graph: Graph, a: Node, split_size: Any = None, dim: Any = 0, **named: Any
) -> tuple[Views, ...]:
    lengths = next(iter(named.values()), split_size)
    dim = wrapped(dim, _rank(a))
    size = graph.shapes.of(a)[dim]
    if isinstance(lengths, (tuple, list)):
        ends = list(itertools.accumulate(map(_integer, lengths), initial=0))
        if ends[-1] != size or any(length < 0 for length in lengths):
            refuse("expected the sizes of a split to add up to that of its dim", RuntimeError)
    else:
        if _integer(lengths) < 0 or (lengths == 0 and size != 0):
            refuse("expected a positive size for a split", RuntimeError)
        count = int((size + lengths - 1) // lengths) if size else 1
        ends = [0, *(lengths * (part + 1) for part in range(count))]
    return tuple([graph.describe("slice", dim, *pair, 1)] for pair in itertools.pairwise(ends))


def _chunk(graph: Graph, a: Node, chunks: Any, dim: Any = 0) -> tuple[Views, ...]:
    if _integer(chunks) <= 0:
        refuse("expected a positive number of chunks", RuntimeError)
    size = graph.shapes.of(a)[wrapped(dim, _rank(a))]
    return _split(graph, a, (size + chunks - 1) // chunks if size else [0] * int(chunks), dim)


def _unbind(graph: Graph, a: Node, dim: Any = 0) -> tuple[Views, ...]:
    count = int(graph.shapes.of(a)[wrapped(dim, _rank(a))])
    return tuple(_select(graph, a, dim, index) for index in range(count))


def _contiguous(graph: Graph, a: Node, memory_format: object = torch.contiguous_format) -> Views:
    if memory_format != torch.contiguous_format:
        raise TypeError
    return [graph.describe("contiguous")]


VIEWS: dict[str, Callable[..., Views | tuple[Views, ...]]] = {
    "__getitem__": _index,
    "narrow": _narrow,
    "select": _select,
    "unsqueeze": lambda graph, a, dim: [graph.describe("unsqueeze", wrapped(dim, _rank(a) + 1))],
    "squeeze": _squeeze,
    "permute": _permute,
    **dict.fromkeys(["transpose", "swapdims", "swapaxes"], _transpose),
    **dict.fromkeys(["movedim", "moveaxis"], _movedim),
    "t": _t,
    "T": lambda graph, a: _permute(graph, a, list(reversed(range(_rank(a))))),
    "mT": lambda graph, a: _transpose(graph, a, -2, -1),
    **{kind: _sized(kind) for kind in ("view", "reshape", "expand")},
    **{f"{kind}_as": _sized_as(kind) for kind in ("view", "reshape", "expand")},
    "broadcast_to": _sized("expand"),
    "flatten": _flatten,
    "ravel": lambda graph, a: [View("contiguous"), *_flatten(graph, a)],
    "unflatten": _unflatten,
    **dict.fromkeys(["split", "split_with_sizes"], _split),
    "chunk": _chunk,
    "unbind": _unbind,
    "contiguous": _contiguous,
    "detach": lambda graph, a: [View("detach")],
    "data": lambda graph, a: [View("data")],
}
