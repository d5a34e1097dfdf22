"""Writes traced values as one program, whose inputs are what it cannot compute.

A program's reductions keep their dims, so a value lies in it with gaps: its *placement* gives the
program's dim for each of its own. `squeeze` and `unsqueeze` then only change the placement.
"""

from collections.abc import Collection, Container, Sequence
from typing import TypeAlias

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node, in_order
from singe_ops._fuse.rewrites import Rewrites
from singe_ops._ops.counterparts import is_narrow
from singe_ops._program import graph as programs
from singe_ops._program.graph import Output, Program

Placement: TypeAlias = tuple[int, ...]  # counted from the end
_Placed: TypeAlias = tuple[Node, Placement]


class Writer:
    def __init__(
        self, graph: Graph, rewrites: Rewrites, stored: Container[Node], outputs: Sequence[Node]
    ) -> None:
        self.inputs: dict[programs.Node, Node] = {}  # what each input of the program stands for
        self.missing_dims: list[int] = []  # how many leading ones each output lacks
        self._graph = graph
        self._rewrites = rewrites
        self._stored = stored
        self._written: dict[_Placed, programs.Node] = {}
        self._ranks: dict[programs.Node, int] = {}
        self._origins: dict[programs.Node, Node] = {}
        self._placements: dict[Node, Placement] = {}
        self._outputs = list(map(self._output, outputs))
        if outputs and not any(node.operation == "tensor" for node in self.inputs):
            self._tell_the_device(outputs)

    def _tell_the_device(self, outputs: Sequence[Node]) -> None:
        """Positions and 0-d tensors on the host do not, so the program gets an input that does."""
        behind = [one for node in outputs for one in node.inputs]
        if not behind:
            refuse("expected a result to depend on a tensor, which tells the device")
        rank, slot = max(behind)
        kinds = {node.operation for node in self.inputs}
        if "iota" in kinds or "scalar" not in kinds:
            self._write((self._graph.tensors[slot], _dense(rank)))

    def program(self) -> Program:
        self.inputs = dict(sorted(self.inputs.items(), key=lambda item: item[1].order))
        others = list(self._origins)
        used = {argument for node in others for argument in node.arguments}
        results = {output.node for output in self._outputs}
        roundings = {
            node: programs.Node("cast", (node,), node.dtype)
            for node, origin in self._origins.items()
            if node in used and _is_held_wide(node)
            if origin in self._graph.rounded or node in results
        }
        program = Program((*self.inputs, *others), tuple(self._outputs), torch.get_default_dtype())
        return program.replacing(roundings)

    def _output(self, node: Node) -> Output:
        placement = self._natural_placement(node)
        written = self._write((node, placement))
        dims = range(-self._ranks[written], 0)
        self.missing_dims.append(sum(dim not in dims for dim in placement))
        return Output(written, tuple(dim for dim in dims if dim not in placement))

    def _natural_placement(self, node: Node) -> Placement:
        """One that has room for the dims that its reductions drop."""
        if node not in self._placements:
            rank, placement = node.rank or 0, None
            if node.is_in_memory or node in self._stored:
                pass
            elif node.is_elementwise:
                placements = map(self._natural_placement, in_order(node.sources))
                placement = next((one for one in placements if one != _dense(len(one))), None)
                placement = placement and _inserted(placement, range(rank - len(placement)))
            elif node.reduces or node.is_view("squeeze", "unsqueeze"):
                change = _inserted if node.is_view("unsqueeze") else _removed
                inner = self._natural_placement(node.arguments[0])
                placement = change(inner, self._graph.shapes.parameters(node.view))
            self._placements[node] = placement or _dense(rank)
        return self._placements[node]

    def _write(self, root: _Placed) -> programs.Node:
        pending = [root]  # not recursive, since a chain may be thousands long
        while pending:
            placed = pending[-1]
            if placed in self._written:
                pending.pop()
                continue
            arguments = self._arguments_of(*placed)
            if missing := [one for one in arguments or () if one not in self._written]:
                pending += reversed(missing)
            elif arguments is None:
                self._written[placed] = self._input(*placed)
            else:
                self._written[placed] = self._combine(*placed, arguments)
        return self._written[root]

    def _combine(self, node: Node, placement: Placement, arguments: list[_Placed]) -> programs.Node:
        written = tuple(self._written[one] for one in arguments)
        if not node.view and not node.gathers:
            return self._compute(node, placement, written)
        if written:  # of its stand-in
            return written[0]
        tensors = [
            self._write(placed) if self._arguments_of(*placed) is None else self._input(*placed)
            for placed in _placed_arguments(node, placement)
        ]
        return self._compute(node, placement, tuple(tensors))

    def _arguments_of(self, node: Node, placement: Placement) -> list[_Placed] | None:
        """What has to be written first. None if it has to be an input."""
        if node.slot is not None or node.is_in_memory or node in self._stored:
            return None
        if not node.view and not node.gathers:
            return _placed_arguments(node, placement)
        source = node.arguments[0]
        if node.gathers:
            moved = None if source in self._stored else self._rewrites.at_inputs(node)
            return [(moved, placement)] if moved else []
        if source in self._stored:
            return None
        if node.is_view("squeeze", "unsqueeze") and source.rank:
            change = _inserted if node.is_view("squeeze") else _removed
            inner = change(placement, self._graph.shapes.parameters(node.view))
            if inner is not None:
                return [(source, inner)]
        moved = self._rewrites.at_inputs(node)
        return [(moved, placement)] if moved else None

    def _compute(
        self, node: Node, placement: Placement, arguments: tuple[programs.Node, ...]
    ) -> programs.Node:
        dims = tuple(placement[dim] for dim in node.dims)
        written = programs.Node(node.operation, arguments, node.dtype, dims, node.constant)
        self._ranks[written] = max((self._ranks[x] for x in arguments), default=0)
        self._origins[written] = node
        return written

    def _input(self, node: Node, placement: Placement) -> programs.Node:
        rank = -placement[0] if placement else 0
        if node.takes_number:
            written = programs.Node(node.operation, (), node.dtype, placement[:1])
        elif placement != _dense(rank):
            for dim in range(rank):
                if dim - rank not in placement:
                    node = self._graph.view(node, self._graph.describe("unsqueeze", dim))
            key = node, _dense(rank)
            if key not in self._written:
                self._written[key] = self._input(*key)
            return self._written[key]
        else:
            written = programs.Node("tensor" if rank else "scalar", (), node.dtype)
        self.inputs[written] = node
        self._ranks[written] = rank
        return written


def _placed_arguments(node: Node, placement: Placement) -> list[_Placed]:
    return [(x, placement[len(placement) - (x.rank or 0) :]) for x in node.arguments]


def _dense(rank: int) -> Placement:
    return tuple(range(-rank, 0))


def _removed(placement: Placement, positions: Collection[int]) -> Placement | None:
    return tuple(dim for position, dim in enumerate(placement) if position not in positions)


def _inserted(placement: Placement, positions: Collection[int]) -> Placement | None:
    """With a new dim at each of `positions`, as the result counts them. None if one is taken."""
    rest, dims = list(placement), [0]
    for position in reversed(range(len(placement) + len(positions))):
        dims.append(dims[-1] - 1 if position in positions else rest.pop())
        if dims[-1] >= dims[-2]:
            return None
    return tuple(reversed(dims[1:]))


def _is_held_wide(node: programs.Node) -> bool:
    """Whether a computed value may be a half, and so kept in float32."""
    return (is_narrow(node.dtype) or node.dtype == torch.complex32) and node.operation != "cast"
