"""Writes the functions that make a tensor from sizes, out of the positions along its dims."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from singe_ops._fuse import randomness
from singe_ops._fuse.arguments import number_type
from singe_ops._fuse.conversions import require_fit, require_integer_fit
from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.numbers import Number
from singe_ops._fuse.queries import device_of
from singe_ops._fuse.views import integers

_Draw = Callable[[Graph, Sequence[Any], Node, torch.dtype], Node]

# Each element compares its position with that of every number in the list.
_MOST_LISTED = 256


def _argument_on(graph: Graph, device: Any) -> Node:
    """Programs run where their tensors are."""
    wanted = torch.get_default_device() if device is None else torch.device(device)
    for tensor in sorted(graph.tensors.values(), key=lambda node: -(node.rank or 0)):
        found = device_of(graph, tensor)
        if wanted in (found, torch.device(found.type)):
            return tensor
    refuse(f"cannot make a tensor on {wanted}, where no argument is; pass device=x.device")


def _shape(sizes: Sequence[Any], size: Any) -> list[Any]:
    shape = integers(sizes, {} if size is None else {"size": size})
    if not all(one >= 0 for one in shape):
        refuse("expected sizes that are not negative", RuntimeError)
    return shape


def _filled(graph: Graph, shape: Sequence[Any], value: Any, like: Node, dtype: torch.dtype) -> Node:
    require_fit(value, dtype)
    if isinstance(value, Node):  # torch reads it as a number
        require(not value.rank, "a number or a 0-d tensor as the value", TypeError)
        value = graph.apply("detach", value)
    if not shape:  # it has to know its device
        return graph.view(_filled(graph, [1], value, like, dtype), graph.describe("squeeze", 0))
    result = graph.cast(value, dtype)
    for dim, size in enumerate(shape, -len(shape)):
        result = graph.apply("expand", result, graph.iota(size, dim, like))
    return result


def _full(graph: Graph, size: Any, b: Any, *, dtype: Any = None, device: Any = None) -> Node:
    dtype = dtype or _natural_dtype(graph, b)
    return _filled(graph, _shape((), size), b, _argument_on(graph, device), dtype)


def _natural_dtype(graph: Graph, value: Any) -> torch.dtype:
    """Of a tensor that is filled with `value`. A 0-d tensor counts as the number that it holds."""
    dtype = graph.node(value).dtype
    if dtype.is_floating_point:
        return torch.get_default_dtype()
    if dtype.is_complex:
        return torch.promote_types(torch.get_default_dtype(), torch.complex32)
    return dtype if dtype == torch.bool else torch.int64


def _flattened(data: Any) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their numbers in order."""
    shape, items = [], [data]
    while any(isinstance(item, (tuple, list)) for item in items):
        lengths = {len(item) if isinstance(item, (tuple, list)) else None for item in items}
        require(len(lengths) == 1, "nested lists of equal lengths", ValueError)
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    if len(items) > _MOST_LISTED or not all(map(number_type, items)):
        refuse(f"cannot fuse a list of tensors or of over {_MOST_LISTED} numbers; pass a tensor")
    return shape, items


def _listed(graph: Graph, data: Any, like: Node, dtype: torch.dtype | None) -> Node:
    shape, items = _flattened(data)
    dtypes = [_natural_dtype(graph, item) for item in items or [0.0]]
    dtype = dtype or reduce(torch.promote_types, dtypes)
    require_integer_fit(dtype, *items)
    parts = [graph.cast(item, dtype) for item in items]
    for dim in range(-1, -len(shape) - 1, -1) if items else ():
        size = shape[dim]
        positions = graph.iota(size, dim, like)
        parts = [
            _chosen(graph, positions, parts[at : at + size]) for at in range(0, len(parts), size)
        ]
    return parts[0] if items else _filled(graph, shape, 0, like, dtype)


def _chosen(graph: Graph, positions: Node, parts: Sequence[Node]) -> Node:
    result = graph.apply("expand", parts[0], positions)
    for position, part in enumerate(parts[1:], 1):
        result = graph.apply("where", graph.apply("eq", positions, position), part, result)
    return result


def listed_index(graph: Graph, a: Node, index: Sequence[Any]) -> Node:
    """The tensor that a list, a tuple or a range stands for as an index of `a`."""
    if isinstance(index, range):
        end = index.start + len(index) * index.step
        return _arange(graph, index.start, end, index.step, device=device_of(graph, a))
    return _listed(graph, index, a, None if _flattened(index)[1] else torch.int64)


def _tensor(graph: Graph, data: Any, *, dtype: Any = None, device: Any = None) -> Node:
    if isinstance(data, (tuple, list)):
        return _listed(graph, data, _argument_on(graph, device), dtype)
    if isinstance(data, Node):
        return graph.cast(graph.apply("detach", data), dtype or data.dtype)
    dtype = dtype or _natural_dtype(graph, data)
    require_integer_fit(dtype, data)
    return graph.cast(data, dtype)


def _constant(value: float, graph: Graph, *sizes: Any, size: Any = None, **options: Any) -> Node:
    return _full(graph, _shape(sizes, size), value, **options)


def _new_full(
    graph: Graph, a: Node, size: Any, b: Any, *, dtype: Any = None, device: Any = None
) -> Node:
    like = a if device is None else _argument_on(graph, device)
    return _filled(graph, _shape((), size), b, like, dtype or a.dtype)


def _new_constant(
    value: int, graph: Graph, a: Node, *sizes: Any, size: Any = None, **options: Any
) -> Node:
    return _new_full(graph, a, _shape(sizes, size), value, **options)


def _arange(
    graph: Graph,
    start: Any = 0,
    b: Any = None,
    step: Any = 1,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Node:
    start, end = (0, start) if b is None else (start, b)
    if not all(isinstance(x, (int, float)) for x in (start, end, step)):
        refuse("expected numbers for `arange`, since a size cannot depend on a tensor's value")
    if step == 0 or (end - start) * step < 0:
        refuse("expected a step that leads from the start of `arange` to its end", RuntimeError)
    is_whole = all(isinstance(x, int) for x in (start, end, step))
    dtype = dtype or (torch.int64 if is_whole else torch.get_default_dtype())
    if not (is_whole or dtype.is_floating_point):
        refuse("cannot fuse an `arange` of integers from floats; pass integers")
    length = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    values = graph.iota(length, -1, _argument_on(graph, device))
    values = values if is_whole else graph.convert(values, torch.float64)
    if isinstance(step, Number) or step != 1:
        values = graph.apply("mul", values, step)
    if isinstance(start, Number) or start != 0:
        values = graph.apply("add", values, start)
    return graph.convert(values, dtype)


def _linspace(
    graph: Graph, start: Any, b: Any, steps: Any, *, dtype: Any = None, device: Any = None
) -> Node:
    dtype = dtype or torch.get_default_dtype()
    if not all(isinstance(x, (int, float)) for x in (start, b)):
        refuse("cannot fuse `linspace` between tensors or complex numbers; use `lerp`")
    require(dtype != torch.bool, "a dtype other than bool for `linspace`")
    require(steps >= 0, "a number of steps that is not negative")
    require_fit(start, dtype)
    require_fit(b, dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        start, b = math.trunc(start), math.trunc(b)
    end, step = (b, (b - start) / (steps - 1)) if steps > 1 else (start, 0.0)
    positions = graph.iota(steps, -1, _argument_on(graph, device))
    # Each half counts from its own end, so that both ends are exact.
    is_early = graph.apply("lt", positions, steps // 2)
    counts = graph.apply("where", is_early, positions, graph.apply("sub", positions, steps - 1))
    origins = graph.apply("where", is_early, *(graph.cast(x, torch.float64) for x in (start, end)))
    values = graph.apply("fma", graph.convert(counts, torch.float64), step, origins)
    return graph.convert(values, dtype)


def _random(
    draw: _Draw, graph: Graph, *sizes: Any, size: Any = None, dtype: Any = None, device: Any = None
) -> Node:
    like = _argument_on(graph, device)
    return draw(graph, _shape(sizes, size), like, dtype or torch.get_default_dtype())


def _random_like(
    draw: _Draw, graph: Graph, a: Node, *, dtype: Any = None, device: Any = None
) -> Node:
    return draw(graph, graph.shapes.of(a), a, dtype or a.dtype)


FACTORIES: dict[str, Callable[..., Node]] = {
    "arange": _arange,
    "linspace": _linspace,
    "tensor": _tensor,
    "full": _full,
    "new_full": _new_full,
    **dict.fromkeys(["zeros", "empty"], partial(_constant, 0.0)),
    **dict.fromkeys(["new_zeros", "new_empty"], partial(_new_constant, 0)),
    "ones": partial(_constant, 1.0),
    "new_ones": partial(_new_constant, 1),
    "rand": partial(_random, randomness.uniform),
    "randn": partial(_random, randomness.normal),
    "rand_like": partial(_random_like, randomness.uniform),
    "randn_like": partial(_random_like, randomness.normal),
}
