"""The sizes of a traced value, as numbers of the host program. Only those that are used cost."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.host import Host, shape_of
from singe_ops._fuse.nodes import Node, View, in_order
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

    def parameters(self, view: View | None) -> list[Any]:
        return list(map(self._in_slot, view.parameters if view else ()))

    def _in_slot(self, slot: int) -> Any:
        return self._constants.get(slot, Number(self._host, slot))

    def bounds(self, node: Node) -> tuple[Any, Any]:
        """Where a slice starts and ends, within its dim."""
        dim, start, stop, _ = self.parameters(node.view)
        size = self.of(node.arguments[0])[dim]
        first = 0 if start is None else on_host(_clamped, start, size)
        return first, size if stop is None else on_host(_clamped, stop, size)

    def of(self, node: Node) -> tuple[Any, ...]:
        if node not in self._known:
            self._known[node] = tuple(self._work_out(node))
        return self._known[node]

    def _work_out(self, node: Node) -> Sequence[Any]:
        host, dims = self._host, range(-(node.rank or 0), 0)
        if node.slot is not None and node.operation == "iota":
            return [self._in_slot(node.slot)] + [1] * (len(dims) - 1)
        if node.slot is not None:
            shape = host.apply(shape_of, node.slot, None) if dims else 0
            return [Number(host, host.apply(operator.getitem, shape, dim)) for dim in dims]
        if node.view:
            return self._of_step(node, node.view.kind, list(self.of(node.arguments[0])))
        if node.reduces:
            return [1 if dim in node.dims else self.of(node.arguments[0])[dim] for dim in dims]
        sources = node.arguments if node.gathers else in_order(node.sources)
        shapes = [list(self.of(source)) for source in sources]
        if node.gathers:
            shapes[0][node.dims[0]] = 1
        along = ([shape[dim] for shape in shapes if len(shape) >= -dim] for dim in dims)
        return [functools.reduce(_broadcast, sizes) for sizes in along]

    def _of_step(self, node: Node, kind: str, sizes: list[Any]) -> Sequence[Any]:
        match kind, self.parameters(node.view):
            case "slice", [dim, _, _, step]:
                first, end = self.bounds(node)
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
                return inferred(new, math.prod(sizes))
            case "flatten", [first, last]:
                sizes[first : last + 1] = [math.prod(sizes[first : last + 1])]
            case "unflatten", [dim, *new]:
                sizes[dim : dim + 1] = inferred(new, sizes[dim])
            case "seed", _:
                return []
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


def example(size: Any) -> Any:
    """Its value in the call that is traced, for a guess that `are_equal` then checks."""
    return size.host.values[size.slot] if isinstance(size, Number) else size


def wrapped(dim: Any, rank: int) -> int:
    """Counted from the front. A 0-d tensor takes the dims of a 1-D one."""
    index, count = operator.index(pinned(dim)), max(rank, 1)
    if not -count <= index < count:
        refuse(f"expected dim in [{-count}, {count - 1}], but got {index}", IndexError)
    return index % count


def _is_same(a: Any, b: Any) -> bool:
    return isinstance(a, Number) and isinstance(b, Number) and a.slot == b.slot


def _broadcast(a: Any, b: Any) -> Any:
    if _is_same(a, b) or (type(b) is int and b == 1):
        return a
    return on_host(_unless_one, a, b)


def _unless_one(a: int, b: int) -> int:
    return b if a == 1 else a


def _clamped(index: int, size: int) -> int:
    return max(index + size, 0) if index < 0 else min(index, size)


def inferred(sizes: list[Any], total: Any) -> list[Any]:
    """With the size that a -1 stands for."""
    known = [size for size in sizes if size != -1]
    if len(known) == len(sizes):
        return sizes
    if len(known) < len(sizes) - 1 or not math.prod(known):
        refuse("cannot tell which size a -1 stands for", RuntimeError)
    return [total // math.prod(known) if size == -1 else size for size in sizes]
