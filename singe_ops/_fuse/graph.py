"""The operations of a traced function, and the program that they make."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from singe_ops._fuse.arguments import number_type, plain_number
from singe_ops._fuse.errors import refuse
from singe_ops._fuse.host import Host
from singe_ops._fuse.numbers import Number
from singe_ops._ops.counterparts import is_narrow
from singe_ops._program import graph as programs
from singe_ops._program.graph import Output, Program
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


@dataclasses.dataclass(frozen=True, eq=False)
class Node(programs.Node):
    """A node of the program, with what tracing knows about its shape and its origin."""

    arguments: tuple["Node", ...]
    rank: int | None = None  # as the function sees it; None for a number
    tensors: frozenset["Node"] = frozenset()  # the inputs that it is computed from
    slot: int | None = None  # of an input
    is_reduced: bool = False  # whether it is a reduction, or comes from one
    squeezed: tuple[int, ...] = ()  # the reduced dims that the program keeps and `rank` omits

    @property
    def sources(self) -> frozenset["Node"]:
        return self.tensors if self.slot is None or self.rank is None else frozenset([self])


class Graph:
    """Collects nodes. Promotion, and the removal of repeated work, are the native builder's."""

    def __init__(self, host: Host, usual_constants: frozenset[str] | None) -> None:
        self.host = host
        self.constants: set[str] = set()
        self._usual_constants = usual_constants
        self._nodes: list[Node] = []
        self._numbers: dict[int, Node] = {}
        self._varying: set[Node] = set()
        self._rounded: set[Node] = set()

    def tensor(self, slot: int, dtype: torch.dtype, rank: int) -> Node:
        return self._add(_input(dtype, rank, slot))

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
        return self._add(self._derive(operation, operands))

    def cast(self, operand: Any, dtype: torch.dtype) -> Node:
        """From here on, and before, every use of `operand` sees it rounded to its own dtype."""
        node = self.node(operand)
        self._rounded.add(node)
        return self.convert(node, dtype)

    def convert(self, node: Node, dtype: torch.dtype) -> Node:
        """A cast straight from the precision that `node` is computed in."""
        if node.dtype == dtype and node.rank is not None:
            return node
        return self._add(self._derive("cast", [node], dtype))

    def viewed(self, node: Node, like: Node) -> Node:
        """`node` as seen through the input `like`, whose shape differs only in leading ones."""
        if node.rank == like.rank:
            return node
        copy = self._derive("cast", [self.spread(node, like, node.dtype)], node.dtype)
        return self._add(dataclasses.replace(copy, rank=like.rank))

    def spread(self, operand: Any, like: Node, dtype: torch.dtype) -> Node:
        """`operand` in `dtype`, broadcast against `like`."""
        node = self.cast(operand, dtype)
        return node if like.sources <= node.sources else self.apply("expand", node, like)

    def reduce(
        self, operation: str, operands: Sequence[Node], dims: tuple[int, ...], keepdim: bool
    ) -> Node:
        node = self._derive(operation, operands)
        squeezed = () if keepdim else dims
        rank = (node.rank or 0) - len(squeezed)
        return self._add(
            dataclasses.replace(node, dims=dims, rank=rank, is_reduced=True, squeezed=squeezed)
        )

    def order(self, order: float) -> Node:
        """The order of a norm. All that have no kernels of their own share one."""
        if order in (0, 1, 2) or math.isinf(order):
            return self._add(Node("constant", (), torch.float64, constant=order))
        return self._varying_number(order, torch.float64)

    def program(self, outputs: Sequence[Node]) -> tuple[Program, list[Node]]:
        """The program that computes `outputs`, and its inputs."""
        live = set(outputs)
        for node in reversed(self._nodes):
            if node in live:
                live.update(node.arguments)
        nodes = [node for node in self._nodes if node in live]
        reduced = [node.arguments[0] for node in nodes if node.reduces]
        for node in (*reduced, *(output for output in outputs if not output.is_reduced)):
            if any((source.rank or 0) > (node.rank or 0) for source in node.sources):
                reason = "an updated tensor overlaps another of fewer dims; clone one of them first"
                refuse(reason, RuntimeError)
        inputs = [node for node in nodes if node.slot is not None]
        if (operands := len(set(inputs) - self._varying) + len(outputs)) > MAX_OPERANDS:
            refuse(f"expected at most {MAX_OPERANDS} inputs and outputs, but got {operands}")
        if all(node.rank is None for node in inputs):
            refuse("expected a result to depend on a tensor, which tells the device")
        others = [node for node in nodes if node.slot is None]
        used = {argument for node in others for argument in node.arguments}
        rounded = filter(_is_held_wide, used & {*self._rounded, *outputs})
        roundings: dict[programs.Node, programs.Node] = {
            node: programs.Node("cast", (node,), node.dtype) for node in rounded
        }
        results = tuple(Output(node, node.squeezed) for node in outputs)
        program = Program((*inputs, *others), results, torch.get_default_dtype())
        return program.replacing(roundings), inputs

    def _is_varying(self, constant: str) -> bool:
        """Whether a constant is new since the first trace, as a captured number that changes is.

        Passing it at run time spares a new kernel for each of its values.
        """
        usual = self._usual_constants
        return usual is not None and constant not in usual and len(self._varying) < MAX_VARYING

    def _varying_number(self, value: float, dtype: torch.dtype) -> Node:
        node = self._number(self.host.constant(value), dtype)
        self._varying.add(node)
        return node

    def _number(self, slot: int, dtype: torch.dtype) -> Node:
        if slot not in self._numbers:
            self._numbers[slot] = self._add(_input(dtype, None, slot))
        return self._numbers[slot]

    def _derive(
        self, operation: str, operands: Sequence[Any], cast_to: torch.dtype | None = None
    ) -> Node:
        arguments = tuple(map(self.node, operands))
        is_reduced = any(argument.is_reduced for argument in arguments)
        if is_reduced and operation != "cast":
            refuse(f"cannot fuse `{operation}` after a reduction, which must come last")
        types = tuple((node.dtype, node.rank and 1) for node in arguments)
        try:
            dtype = _result_dtype(operation, types, cast_to, torch.get_default_dtype())
        except RuntimeError as error:
            refuse(str(error).removeprefix("singe::fused: "), type(error))
        return Node(
            operation,
            arguments,
            dtype,
            rank=max(argument.rank or 0 for argument in arguments),
            tensors=frozenset().union(*(argument.sources for argument in arguments)),
            is_reduced=is_reduced,
            squeezed=arguments[0].squeezed,
        )

    def _add(self, node: Node) -> Node:
        if len(self._nodes) == MAX_NODES:
            refuse(f"expected at most {MAX_NODES} operations, inputs and constants")
        self._nodes.append(node)
        return node


def _input(dtype: torch.dtype, rank: int | None, slot: int | None = None) -> Node:
    kind = "number" if rank is None else "tensor" if rank else "scalar"
    return Node(kind, (), dtype, rank=rank, slot=slot)


def _is_held_wide(node: Node) -> bool:
    """Whether it may be a half that is computed, and so kept in float32."""
    is_half = is_narrow(node.dtype) or node.dtype == torch.complex32
    return is_half and node.slot is None and node.operation != "cast"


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
