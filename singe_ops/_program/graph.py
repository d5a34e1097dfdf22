"""The structure of a program, which docs/program-format.md describes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from singe_ops._program.operations import OPERATIONS


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    operation: str  # a row of the table, or the kind of an input
    arguments: tuple["Node", ...]
    dtype: torch.dtype
    dims: tuple[int, ...] = ()  # of a reduction, a gather or an iota, counted from the end
    constant: float | None = None

    @property
    def takes_tensor(self) -> bool:
        return self.operation in ("tensor", "scalar")

    @property
    def takes_number(self) -> bool:
        return self.operation in ("number", "iota")

    @property
    def reduces(self) -> bool:
        return self.operation in OPERATIONS and OPERATIONS[self.operation].reduces

    @property
    def gathers(self) -> bool:
        """Its arguments are then a table and an index, and both are `tensor` inputs."""
        return self.operation in OPERATIONS and OPERATIONS[self.operation].gathers

    @property
    def operands(self) -> tuple["Node", ...]:
        """The arguments whose values it reads, and not only their shapes."""
        return self.arguments[:1] if self.operation == "expand" else self.arguments


class Output(NamedTuple):
    node: Node
    squeezed: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    nodes: tuple[Node, ...]  # each after its arguments
    outputs: tuple[Output, ...]
    default_dtype: torch.dtype = torch.float64

    @property
    def tensors(self) -> list[Node]:
        """The inputs that a call's `tensors` go to."""
        return [node for node in self.nodes if node.takes_tensor]

    @property
    def numbers(self) -> list[Node]:
        """The inputs that a call's `numbers` go to."""
        return [node for node in self.nodes if node.takes_number]

    def read_by(self, roots: Iterable[Node]) -> set[Node]:
        """`roots`, and the nodes whose values they are computed from."""
        found = set(roots)
        for node in reversed(self.nodes):
            if node in found:
                found.update(node.operands)
        return found

    def replacing(self, replacements: Mapping[Node, Node]) -> "Program":
        """A node stays only if it is an argument of its own replacement."""
        nodes: list[Node] = []
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            new = replacements.get(node, node)
            for step in (node, new) if node in new.arguments else (new,):
                arguments = tuple(copies[argument] for argument in step.arguments)
                copies[node] = dataclasses.replace(step, arguments=arguments)
                nodes.append(copies[node])
        outputs = tuple(Output(copies[node], squeezed) for node, squeezed in self.outputs)
        return Program(tuple(nodes), outputs, self.default_dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
