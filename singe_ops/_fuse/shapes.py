"""The sizes of a traced value, as numbers of the host program. Only those that are used cost."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.host import Host
from singe_ops._fuse.nodes import Node, in_order
from singe_ops._fuse.numbers import Number, combine, pinned


class Shapes:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._known: dict[Node, tuple[Any, ...]] = {}
        self._constants: dict[int, Any] = {}
        self._slots: dict[str, int] = {}

    def slot_of(self, parameter: Any) -> int:
        """Equal constants share one, so that equal views can be told."""
        if isinstance(parameter, Number):
            return parameter.slot
        slot = self._slots.setdefault(repr(parameter), self._host.constant(parameter))
        self._constants[slot] = parameter
        return slot

    def parameters(self, node: Node) -> list[Any]:
        slots = node.view.parameters if node.view else ()
        return [self._constants.get(slot, Number(self._host, slot)) for slot in slots]

    def of(self, node: Node) -> tuple[Any, ...]:
        if node not in self._known:
            self._known[node] = tuple(self._work_out(node))
        return self._known[node]

    def _work_out(self, node: Node) -> Sequence[Any]:
        host, dims = self._host, range(-(node.rank or 0), 0)
        if node.slot is not None:
            if node.operation == "iota":
                return [self._constants.get(node.slot, Number(host, node.slot))] + [1] * len(
                    dims[1:]
                )
            return [Number(host, host.apply(_size_of, node.slot, dim)) for dim in dims]
        if node.view:
            return self._of_step(node, node.view.kind, list(self.of(node.arguments[0])))
        if node.reduces:
            return [1 if dim in node.dims else self.of(node.arguments[0])[dim] for dim in dims]
        shapes = [self.of(source) for source in in_order(node.sources)]
        along = ([shape[dim] for shape in shapes if len(shape) >= -dim] for dim in dims)
        return [functools.reduce(_broadcast, sizes) for sizes in along]

    def _of_step(self, node: Node, kind: str, sizes: list[Any]) -> Sequence[Any]:
        match kind, self.parameters(node):
            case "slice", [dim, start, stop, step]:
                first = 0 if start is None else on_host(_clamped, start, sizes[dim])
                end = sizes[dim] if stop is None else on_host(_clamped, stop, sizes[dim])
                sizes[dim] = (on_host(max, end - first, 0) + step - 1) // step
            case "select", [dim, _]:
                del sizes[dim]
            case "unsqueeze", [dim]:
                sizes.insert(dim, 1)
            case "squeeze", dims:
                return [size for dim, size in enumerate(sizes) if dim not in dims]
            case "permute", dims:
                return [sizes[dim] for dim in dims]
            case "expand", new:
                return [sizes[d] if new[d] == -1 else new[d] for d in range(-len(new), 0)]
            case "reshape", new:
                return _inferred(new, math.prod(sizes))
            case "flatten", [first, last]:
                sizes[first : last + 1] = [math.prod(sizes[first : last + 1])]
            case "unflatten", [dim, *new]:
                sizes[dim : dim + 1] = _inferred(new, sizes[dim])
            case "concat", [dim]:
                sizes[dim] = sum(self.of(part)[dim] for part in node.arguments)
        return sizes


def on_host(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    is_known = not isinstance(a, Number) and not isinstance(b, Number)
    return function(a, b) if is_known else combine(function, a, b)


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """The trace comes to assume the answer, but not the sizes."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(_is_same(a, b) or a == b for a, b in pairs)


def wrapped(dim: Any, rank: int) -> int:
    """Counted from the front. A 0-d tensor takes the dims of a 1-D one."""
    dim, count = operator.index(pinned(dim)), max(rank, 1)
    if not -count <= dim < count:
        refuse(f"expected dim in [{-count}, {count - 1}], but got {dim}", IndexError)
    return dim % count


def _is_same(a: Any, b: Any) -> bool:
    return isinstance(a, Number) and isinstance(b, Number) and a.slot == b.slot


def _size_of(tensor: torch.Tensor, dim: int) -> int:
    return tensor.shape[dim]


def _broadcast(a: Any, b: Any) -> Any:
    if _is_same(a, b) or (type(b) is int and b == 1):
        return a
    return on_host(_unless_one, a, b)


def _unless_one(a: int, b: int) -> int:
    return b if a == 1 else a


def _clamped(index: int, size: int) -> int:
    return max(index + size, 0) if index < 0 else min(index, size)


def _inferred(sizes: list[Any], total: Any) -> list[Any]:
    known = [size for size in sizes if size != -1]
    return [total // math.prod(known) if size == -1 else size for size in sizes]
