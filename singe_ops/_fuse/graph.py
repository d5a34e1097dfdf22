"""The operations of a traced function."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from singe_ops._fuse.arguments import number_type, plain_number
from singe_ops._fuse.errors import refuse
from singe_ops._fuse.host import Host, unary
from singe_ops._fuse.nodes import Node, View, in_order
from singe_ops._fuse.numbers import Number
from singe_ops._fuse.reshapes import simplified
from singe_ops._fuse.shapes import Shapes
from singe_ops._fuse.steps import DETACHES
from singe_ops._ops.counterparts import is_narrow
from singe_ops._program.graph import Output, Program
from singe_ops._program.operations import OPERATIONS
from singe_ops._program.text import read, write

MAX_OPERANDS = 128
MAX_NODES = 2000
# Beside the operands and their gradients, a program has room for this many more inputs.
MAX_VARYING = 256

_NUMBER_DTYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}

# Which arguments of an operation promote together, if not all do.
_PROMOTED = {
    "where": slice(1, 3),
    **dict.fromkeys(["add_scaled", "sub_scaled"], slice(2)),
    **dict.fromkeys(
        ["masked_fill", "expand", "logical_and", "logical_or", "logical_xor"], slice(0)
    ),
}


class Graph:
    """Collects nodes. Promotion, and the removal of repeated work, are the native builder's."""

    def __init__(self, host: Host, usual_constants: frozenset[str] | None) -> None:
        self.host = host
        self.constants: set[str] = set()
        self._usual_constants = usual_constants
        self.shapes = Shapes(host)
        self.varying: set[Node] = set()
        self.rounded: set[Node] = set()
        self.tensors: dict[int, Node] = {}  # the inputs before any update, by their slots
        self._count = 0
        self._draws: dict[torch.device, tuple[Node, Iterator[int]]] = {}
        self._iotas: dict[tuple[int, int, object], Node] = {}
        self._numbers: dict[int, Node] = {}
        self._views: dict[tuple[Node, View], Node] = {}

    def tensor(self, slot: int, dtype: torch.dtype, rank: int) -> Node:
        node = _input(dtype, rank, slot)
        self.tensors[slot] = self._add(dataclasses.replace(node, inputs=frozenset([(rank, slot)])))
        return self.tensors[slot]

    def iota(self, length: Any, dim: int, like: Node) -> Node:
        """The positions along `dim`, which counts from the end, on the device of `like`."""
        slot = self.shapes.slot_of(length)
        if (key := (slot, dim, like.inputs)) not in self._iotas:
            node = Node("iota", (), torch.int64, rank=-dim, slot=slot, inputs=like.inputs)
            self._iotas[key] = self._add(node)
        return self._iotas[key]

    def ask(self, node: Node, question: Callable[[Any], bool]) -> bool:
        """Of the tensor that an input is, or is a view of. The trace comes to assume the answer."""
        while node.operation == "view":
            node = node.arguments[0]
        if not node.takes_tensor or node.slot is None:
            return False
        return bool(self.host.pin(self.host.apply(unary, node.slot, question)))

    def draw(self, like: Node, device: torch.device) -> tuple[Node, int]:
        """The call's one seed on the device of `like`, and how often it has been asked for."""
        if device not in self._draws:
            view, tensor = View("seed"), self.tensors[max(like.inputs)[1]]
            seed = Node("step", (tensor,), torch.int64, rank=0, view=view, inputs=tensor.inputs)
            self._draws[device] = self._add(seed), itertools.count()
        seed, numbers = self._draws[device]
        return seed, next(numbers)

    def node(self, operand: Any) -> Node:
        """The node of a node or a number."""
        if isinstance(operand, Node):
            return operand
        kind = number_type(operand)
        if kind is None:
            refuse(f"expected a tensor or a number, but got {type(operand).__name__}", TypeError)
        dtype = _NUMBER_DTYPES[kind]
        if isinstance(operand, Number):
            return self._number(operand.slot, dtype)
        value = plain_number(operand)
        if kind is complex or (kind is int and value >= 1 << 63):  # the text cannot hold these
            return self._number(self.host.constant(value), torch.uint64 if kind is int else dtype)
        constant = f"{kind.__name__} {value!r}"  # which tells 0.0 from -0.0, and equates NaNs
        if self._is_varying(constant):
            return self._varying_number(value, dtype)
        self.constants.add(constant)
        return self._add(Node("constant", (), dtype, constant=value))

    def apply(self, operation: str, *operands: Any) -> Node:
        node = self._derive(operation, operands)
        # A program's value has the dims that it was reduced from, and so never promotes as 0-d.
        if any(x.rank == 0 and _may_keep_dims(x) for x in node.arguments):
            return self._promoted(node)
        return self._add(node)

    def _promoted(self, node: Node) -> Node:
        """`node` with its operands cast to the dtype that they promote to."""
        among = node.arguments[_PROMOTED.get(node.operation, slice(None))]
        if len({x.dtype for x in among if x.rank is not None}) < 2:
            return self._add(node)
        dtype = self._derive("add" if len(among) == 2 else "fma", among).dtype
        if is_narrow(dtype) and OPERATIONS[node.operation].precise_numbers:
            dtype = torch.float32
        casts = {x: self.convert(x, dtype) for x in among if x.rank is not None}
        arguments = [casts.get(x, x) for x in node.arguments]
        return self.convert(self._add(self._derive(node.operation, arguments)), node.dtype)

    def cast(self, operand: Any, dtype: torch.dtype) -> Node:
        node = self.node(operand)
        self.round(node)
        return self.convert(node, dtype)

    def round(self, node: Node) -> None:
        """From here on, and before, every use of `node` sees it rounded to its own dtype."""
        while node.operation == "view" or node.gathers:  # these may move to the inputs
            node = node.arguments[0]
        self.rounded.add(node)

    def convert(self, node: Node, dtype: torch.dtype) -> Node:
        """A cast straight from the precision that `node` is computed in."""
        if node.dtype == dtype and node.rank is not None:
            return node
        return self._add(self._derive("cast", [node], dtype))

    def describe(self, kind: str, *parameters: Any) -> View:
        return View(kind, tuple(map(self.shapes.slot_of, parameters)))

    def view(self, node: Node, *views: View) -> Node:
        for view in views:
            if (node, view) not in self._views:
                self._views[node, view] = self._view(node, view)
            node = self._views[node, view]
        return node

    def _view(self, node: Node, view: View) -> Node:
        if view.kind in DETACHES and not node.is_in_memory:
            return self.apply("detach", node)
        if view.kind == "reshape" and not node.is_in_memory:
            views = simplified(self.shapes.of(node), self.shapes.parameters(view))
            if views is not None:
                return self.view(node, *(self.describe(*one) for one in views))
        rank, count = node.rank or 0, len(view.parameters)
        match view.kind:
            case "view":  # what is only read may as well be a copy, so its strides do not matter
                return self.view(node, view._replace(kind="reshape"))
            case "reshape" | "expand":
                rank = count
            case "unsqueeze":
                rank += 1
            case "select":
                rank -= 1
            case "squeeze":
                rank -= count
            case "unflatten":
                rank += count - 2
            case "flatten":
                first, last = (self.host.values[slot] for slot in view.parameters)
                rank -= last - first
        return Node("view", (node,), node.dtype, rank=rank, view=view, inputs=node.inputs)

    def views_of(self, node: Node) -> list[Node]:
        return [viewed for (source, _), viewed in self._views.items() if source is node]

    def recomputed(self, root: Node, sources: Mapping[Node, Node]) -> Node:
        """The elementwise `root`, from other `sources`."""
        found, pending = set(), [root]
        while pending:
            node = pending.pop()
            if node.is_elementwise and node.rank and node not in found:
                found.add(node)
                pending += node.arguments
        copies = dict(sources)
        for node in in_order(found):
            arguments = tuple(copies.get(argument, argument) for argument in node.arguments)
            copies[node] = _elementwise(node.operation, arguments, node.dtype)
            if node in self.rounded:
                self.rounded.add(copies[node])
        return copies[root]

    def step(self, view: View, operands: Sequence[Node]) -> Node:
        """A new tensor that the host makes, with the dtype and the rank of its first operand."""
        first, inputs = operands[0], frozenset().union(*(x.inputs for x in operands))
        node = Node("step", tuple(operands), first.dtype, rank=first.rank, view=view, inputs=inputs)
        return self._add(node)

    def spread(self, operand: Any, like: Node, dtype: torch.dtype) -> Node:
        """`operand` in `dtype`, broadcast against `like`."""
        node = self.cast(operand, dtype)
        return node if like.sources <= node.sources else self.apply("expand", node, like)

    def reduce(
        self, operation: str, operands: Sequence[Node], dims: tuple[int, ...], keepdim: bool
    ) -> Node:
        node = self._derive(operation, operands)
        node = self._add(dataclasses.replace(node, dims=dims, operands_sources=None))
        if keepdim or not dims:
            return node
        return self.view(node, self.describe("squeeze", *(dim + (node.rank or 0) for dim in dims)))

    def gather(self, operation: str, table: Node, index: Node, dim: int) -> Node:
        """`torch.take_along_dim`, for a `dim` that counts from the end."""
        # A program takes an iota as a number, but has to read these two from memory.
        table, index = (self.apply("detach", x) if x.takes_number else x for x in (table, index))
        rank, inputs = max(table.rank or 0, index.rank or 0), table.inputs | index.inputs
        node = Node(operation, (table, index), table.dtype, (dim,), rank=rank, inputs=inputs)
        return self._add(node)

    def order(self, order: float) -> Node:
        """The order of a norm. All that have no kernels of their own share one."""
        if order in (0, 1, 2) or math.isinf(order):
            return self._add(Node("constant", (), torch.float64, constant=order))
        return self._varying_number(order, torch.float64)

    def _is_varying(self, constant: str) -> bool:
        """Whether a constant is new since the first trace, as a captured number that changes is.

        Passing it at run time spares a new kernel for each of its values.
        """
        usual = self._usual_constants
        return usual is not None and constant not in usual and len(self.varying) < MAX_VARYING

    def _varying_number(self, value: float, dtype: torch.dtype) -> Node:
        node = self._number(self.host.constant(value), dtype)
        self.varying.add(node)
        return node

    def _number(self, slot: int, dtype: torch.dtype) -> Node:
        if slot not in self._numbers:
            self._numbers[slot] = self._add(_input(dtype, None, slot))
        return self._numbers[slot]

    def _derive(
        self, operation: str, operands: Sequence[Any], cast_to: torch.dtype | None = None
    ) -> Node:
        arguments = tuple(map(self.node, operands))
        types = tuple((node.dtype, node.rank and 1) for node in arguments)
        try:
            dtype = _result_dtype(operation, types, cast_to, torch.get_default_dtype())
        except RuntimeError as error:
            refuse(str(error).removeprefix("singe::fused: "), type(error))
        return _elementwise(operation, arguments, dtype)

    def _add(self, node: Node) -> Node:
        if self._count == MAX_NODES:
            refuse(f"expected at most {MAX_NODES} operations, inputs and constants")
        self._count += 1
        return node


def _may_keep_dims(node: Node) -> bool:
    return any(rank for rank, _ in node.inputs) or not all(x.is_in_memory for x in node.sources)


def _elementwise(operation: str, arguments: tuple[Node, ...], dtype: torch.dtype) -> Node:
    return Node(
        operation,
        arguments,
        dtype,
        rank=max(argument.rank or 0 for argument in arguments),
        operands_sources=frozenset().union(*(argument.sources for argument in arguments)),
        inputs=frozenset().union(*(argument.inputs for argument in arguments)),
    )


def _input(dtype: torch.dtype, rank: int | None, slot: int | None = None) -> Node:
    kind = "number" if rank is None else "tensor" if rank else "scalar"
    return Node(kind, (), dtype, rank=rank, slot=slot)


@functools.cache
def _result_dtype(
    operation: str,
    types: tuple[tuple[torch.dtype, int | None], ...],
    cast_to: torch.dtype | None,
    default_dtype: torch.dtype,
) -> torch.dtype:
    """Asks the native builder, so that the rules of promotion are written once."""
    inputs = tuple(_input(dtype, rank) for dtype, rank in types)
    result = Node(operation, inputs, cast_to or default_dtype)
    program = Program((*inputs, result), (Output(result),), default_dtype)
    return read(write(program)).outputs[0].node.dtype
