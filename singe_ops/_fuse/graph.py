"""The operations of a traced function, and their text as a program."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from singe_ops._fuse.arguments import number_type, plain_number
from singe_ops._fuse.errors import refuse
from singe_ops._fuse.host import Host
from singe_ops._fuse.numbers import Number
from singe_ops._ops.counterparts import is_narrow
from singe_ops._ops.overloads import ops
from singe_ops._program import dtype_name
from singe_ops._unobserved import unobserved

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


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One line of a program."""

    line: str  # with {} for each argument
    arguments: tuple["Node", ...]
    dtype: torch.dtype
    rank: int | None  # None for a number
    tensors: frozenset["Node"] = frozenset()  # the inputs whose shapes broadcast to its own
    slot: int | None = None  # of an input
    casts: tuple[torch.dtype, ...] = ()  # that follow a reduction, each in a launch of its own

    @property
    def reduces(self) -> bool:
        return self.line.startswith("reduce ")

    @property
    def sources(self) -> frozenset["Node"]:
        return self.tensors if self.slot is None or self.rank is None else frozenset([self])


class Graph:
    """Collects nodes. Promotion, and the removal of repeated work, are the native builder's."""

    def __init__(self, host: Host, usual_constants: frozenset[str] | None) -> None:
        self.host = host
        self.constants: set[str] = set()
        self.reducing: tuple[list[int] | None, bool] | None = None
        self._usual_constants = usual_constants
        self._nodes: list[Node] = []
        self._numbers: dict[int, Node] = {}
        self._varying: set[Node] = set()
        self._rounded: set[Node] = set()

    def tensor(self, slot: int, dtype: torch.dtype, rank: int) -> Node:
        return self._add(Node(_declaration(dtype, rank), (), dtype, rank, slot=slot))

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
        line = f"constant {dtype_name(dtype)} {int(value) if kind is bool else value!r}"
        if self._is_varying(line):
            node = self._number(self.host.constant(value), dtype)
            self._varying.add(node)
            return node
        self.constants.add(line)
        return self._add(Node(line, (), dtype, None))

    def apply(self, operation: str, *operands: Any) -> Node:
        return self._derive(operation + " {}" * len(operands), operands)

    def cast(self, operand: Any, dtype: torch.dtype) -> Node:
        """From here on, and before, every use of `operand` sees it rounded to its own dtype."""
        node = self.node(operand)
        self._rounded.add(node)
        if node.dtype == dtype and node.rank is not None:
            return node
        if not (node.reduces and node.dtype.is_floating_point and dtype.is_floating_point):
            return self._derive(f"cast {{}} {dtype_name(dtype)}", [node])
        if node.casts or is_narrow(node.dtype) or node.dtype != node.arguments[0].dtype:
            return self._add(dataclasses.replace(node, dtype=dtype, casts=(*node.casts, dtype)))
        return self.reduced_into(node, dtype)

    def reduced_into(self, node: Node, dtype: torch.dtype) -> Node:
        """A reduction that converts its accumulator straight to `dtype`."""
        if node.casts or not (node.dtype.is_floating_point and dtype.is_floating_point):
            return self.cast(node, dtype)
        line = f"{node.line.rpartition(' ')[0]} {dtype_name(dtype)}"
        return self._add(dataclasses.replace(node, line=line, dtype=dtype))

    def viewed(self, node: Node, like: Node) -> Node:
        """`node` as seen through the input `like`, whose shape differs only in leading ones."""
        if node.rank == like.rank:
            return node
        spread = self.spread(node, like, node.dtype)
        line = f"cast {{}} {dtype_name(node.dtype)}"
        return self._add(Node(line, (spread,), node.dtype, like.rank, spread.sources))

    def spread(self, operand: Any, like: Node, dtype: torch.dtype) -> Node:
        """`operand` in `dtype`, broadcast against `like`."""
        node = self.cast(operand, dtype)
        # A value takes its shape from the inputs that it depends on, even in name only.
        return node if like.sources <= node.sources else self.apply("where", like, node, node)

    def reduce(
        self,
        words: str,
        node: Node,
        dims: list[int] | None,
        keepdim: bool,
        dtype: torch.dtype | None,
    ) -> Node:
        """`words` are the reduction's name, {} and, for a norm, its order."""
        if self.reducing not in (None, (dims, keepdim)):
            refuse("cannot fuse reductions that differ in `dim` or `keepdim`")
        self.reducing = (dims, keepdim)
        reduced = self._derive(f"reduce {words}", [self.cast(node, dtype) if dtype else node])
        dtype = dtype or reduced.dtype
        rank = node.rank or 0
        if not keepdim:
            rank = 0 if dims is None else max(rank - len(dims), 0)
        line = f"{reduced.line} {dtype_name(dtype)}"
        return self._add(dataclasses.replace(reduced, line=line, dtype=dtype, rank=rank))

    def program(self, outputs: Sequence[Node]) -> tuple[str, list[Node]]:
        """The text that computes `outputs`, and the inputs that it declares."""
        for node in (output.arguments[0] if output.reduces else output for output in outputs):
            if any((source.rank or 0) > (node.rank or 0) for source in node.sources):
                reason = "an updated tensor overlaps another of fewer dims; clone one of them first"
                refuse(reason, RuntimeError)
        live = set(outputs)
        for node in reversed(self._nodes):
            if node in live:
                live.update(node.arguments)
        nodes = [node for node in self._nodes if node in live]
        inputs = [node for node in nodes if node.slot is not None]
        if (operands := len(set(inputs) - self._varying) + len(outputs)) > MAX_OPERANDS:
            refuse(f"expected at most {MAX_OPERANDS} inputs and outputs, but got {operands}")
        if all(node.rank is None for node in inputs):
            refuse("expected a result to depend on a tensor, which tells the device")
        others = [node for node in nodes if node.slot is None]
        used = {argument for node in others for argument in node.arguments}
        rounded = set(filter(_is_held_wide, used & {*self._rounded, *outputs}))
        return _text(inputs + others, outputs, rounded, torch.get_default_dtype()), inputs

    def _is_varying(self, constant: str) -> bool:
        """Whether a constant is new since the first trace, as a captured number that changes is.

        Passing it at run time spares a new kernel for each of its values.
        """
        usual = self._usual_constants
        return usual is not None and constant not in usual and len(self._varying) < MAX_VARYING

    def _number(self, slot: int, dtype: torch.dtype) -> Node:
        if slot not in self._numbers:
            node = Node(_declaration(dtype, None), (), dtype, None, slot=slot)
            self._numbers[slot] = self._add(node)
        return self._numbers[slot]

    def _derive(self, line: str, operands: Sequence[Any]) -> Node:
        arguments = tuple(map(self.node, operands))
        if any(argument.reduces for argument in arguments):
            refuse(f"cannot fuse `{line.split()[0]}` after a reduction, which must come last")
        ranks = [argument.rank for argument in arguments]
        types = tuple((node.dtype, node.rank and 1) for node in arguments)
        try:
            dtype = _result_dtype(line, types, torch.get_default_dtype())
        except RuntimeError as error:
            refuse(str(error).removeprefix("singe::fused: "), type(error))
        tensors = frozenset().union(*(argument.sources for argument in arguments))
        return self._add(Node(line, arguments, dtype, max(rank or 0 for rank in ranks), tensors))

    def _add(self, node: Node) -> Node:
        if len(self._nodes) == MAX_NODES:
            refuse(f"expected at most {MAX_NODES} operations, inputs and constants")
        self._nodes.append(node)
        return node


def _declaration(dtype: torch.dtype, rank: int | None) -> str:
    kind = "number" if rank is None else "tensor" if rank else "scalar"
    return f"{kind} {dtype_name(dtype)}"


def _is_held_wide(node: Node) -> bool:
    """Whether it may be a half that is computed, and so kept in float32."""
    is_half = is_narrow(node.dtype) or node.dtype == torch.complex32
    return is_half and node.slot is None and not node.line.startswith("cast ")


def _text(
    nodes: Sequence[Node], outputs: Sequence[Node], rounded: set[Node], default_dtype: torch.dtype
) -> str:
    names: dict[Node, str] = {}
    lines = [f"singe-program 1 {dtype_name(default_dtype)}"]

    def line(node: Node) -> str:
        return node.line.format(*(names[argument] for argument in node.arguments))

    def define(node: Node, definition: str) -> None:
        names[node] = f"%{len(lines) - 1}"
        lines.append(f"{names[node]} = {definition}")

    for node in nodes:
        if not node.reduces:
            define(node, line(node))
            if node in rounded:
                define(node, f"cast {names[node]} {dtype_name(node.dtype)}")
    lines += [line(node) if node.reduces else f"output {names[node]}" for node in outputs]
    return "\n".join(lines) + "\n"


@functools.cache
def _result_dtype(
    line: str, types: tuple[tuple[torch.dtype, int | None], ...], default_dtype: torch.dtype
) -> torch.dtype:
    """Asks the native builder, so that the rules of promotion are written once."""
    inputs = [Node(_declaration(dtype, rank), (), dtype, rank) for dtype, rank in types]
    result = Node(line, tuple(inputs), default_dtype, 0)
    # The op takes its device from a tensor, which an operation on numbers alone lacks.
    inputs.append(Node(_declaration(torch.bool, 1), (), torch.bool, 1))

    def ask() -> torch.dtype:
        tensors = [
            torch.empty((1,) * node.rank, dtype=node.dtype, device="meta")
            for node in inputs
            if node.rank is not None
        ]
        text = _text([*inputs, result], [result], set(), default_dtype)
        (output,) = ops.fused.default(text, tensors, [False] * (len(inputs) - len(tensors)))
        dtype: torch.dtype = output.dtype
        return dtype

    return unobserved(ask)
