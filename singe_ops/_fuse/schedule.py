"""Cuts a traced function into calls of `singe::fused`, with the host's steps around them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import MAX_OPERANDS, Graph
from singe_ops._fuse.joins import partition
from singe_ops._fuse.nodes import Node, View
from singe_ops._fuse.rewrites import Rewrites
from singe_ops._fuse.steps import STEPS, Step, split
from singe_ops._fuse.trace import Call
from singe_ops._fuse.writer import Writer


class Schedule:
    """A value gets a call of its own only if the host has to view it for the next one."""

    def __init__(self, graph: Graph) -> None:
        self.before: list[Step | Call] = []  # the last call
        self.after: list[Step] = []
        self.last: Call | None = None
        self.last_inputs: list[Node] = []
        self._graph = graph
        self._slots: dict[Node, int] = {}
        self._stored: set[Node] = set()  # what earlier calls have computed
        self._rewrites = Rewrites(graph, self._stored)

    def compute(self, updates: Sequence[Node], results: Sequence[Node]) -> list[int]:
        """Returns the slots of `results`, each a tensor of its own.

        The last call computes `updates` first. Its outputs are counted from the end of the slots.
        """
        for node in (*updates, *results):
            self._graph.round(node)
        slots: dict[int, int] = {}
        while True:
            for index, node in enumerate(results):
                is_new_tensor = node in self._stored or node.operation == "step"
                if is_new_tensor and self._slot_of(node) not in slots.values():
                    slots.setdefault(index, self._slot_of(node))
            rest = [index for index in range(len(results)) if index not in slots]
            inner = [self._rewrites.at_output(results[index]) for index in rest]
            outputs = [*updates, *(node for node, _ in inner)]
            writer = Writer(self._graph, self._rewrites, self._stored, outputs)
            if not self._store(writer.inputs.values()):
                break
        if outputs:
            self.last = self._call(writer, ())
            self.last_inputs = list(writer.inputs.values())
        for position, (index, (_, views)) in enumerate(zip(rest, inner, strict=True), -len(rest)):
            views = [*self._leading_ones(writer, position), *views]
            slots[index] = self.viewed(position, views, self.after)
        return [slots[index] for index in range(len(results))]

    def viewed(self, slot: int, views: Iterable[View], steps: list[Step]) -> int:
        """Appends to `steps` those that view the tensor in `slot`."""
        for kind, parameters in views:
            steps.append(Step(self._graph.host.reserve(), STEPS[kind], (slot, *parameters)))
            slot = steps[-1].target
        return slot

    def _store(self, needed: Iterable[Node]) -> bool:
        """Has one call compute what `needed` are views or copies of. False if there is nothing."""
        needed, stored_any = list(needed), False
        while nodes := list(dict.fromkeys(x for node in needed for x in self._lacking(node))):
            stored_any = True
            inner = list(map(self._rewrites.at_output, nodes))
            writer = Writer(self._graph, self._rewrites, self._stored, [x for x, _ in inner])
            if self._store(writer.inputs.values()):
                continue
            targets = tuple(self._graph.host.reserve() for _ in nodes)
            call = self._call(writer, targets)
            steps: list[Step] = []
            for index, (node, (_, views)) in enumerate(zip(nodes, inner, strict=True)):
                views = [*self._leading_ones(writer, index), *views]
                self._slots[node] = self.viewed(targets[index], views, steps)
            self.before += [call, *steps]
            self._stored.update(nodes)
        return stored_any

    def _lacking(self, node: Node) -> list[Node]:
        """The computed values that the host needs in order to make an input of a program."""
        if node.slot is not None or node in self._slots:
            return []
        if not node.view:
            return [node]
        lacking = []
        for argument in node.arguments:
            # A step's operand may be any value, so a program takes the views in it that it can.
            is_computed = node.operation == "step" and not argument.is_in_memory
            if argument not in self._slots:
                is_whole = is_computed or argument.operation == "iota"
                lacking += [argument] if is_whole else self._lacking(argument)
        return lacking

    def _slot_of(self, node: Node) -> int:
        if node.slot is not None and node not in self._slots:
            return node.slot
        if node not in self._slots and node.view:
            self._store([node])
            operands = tuple(map(self._slot_of, node.arguments))
            if not self._take_apart(node, operands[0]):
                step = STEPS[node.view.kind]
                self._slots[node] = self._step(step, *operands, *node.view.parameters)
        return self._slots[node]

    def _take_apart(self, node: Node, whole: int) -> bool:
        """If `node` and its like cover a tensor, they come from one call.

        Autograd then joins their gradients once, where it would pad each with zeros and add them.
        """
        shapes, view = self._graph.shapes, node.view
        if not (view and node.is_view("slice", "select")):
            return False
        dim = shapes.parameters(view)[0]
        parts = partition(self._graph, node.arguments[0], view.kind, dim)
        if node not in parts:
            return False
        if view.kind == "select":
            pieces = self._step(torch.unbind, whole, shapes.slot_of(dim))
        else:
            lengths = [shapes.slot_of(end - start) for start, end in map(shapes.bounds, parts)]
            pieces = self._step(split, whole, shapes.slot_of(dim), *lengths)
        for index, part in enumerate(parts):
            self._slots[part] = self._step(operator.getitem, pieces, shapes.slot_of(index))
        return True

    def _step(self, function: Callable[..., Any], *operands: int) -> int:
        step = Step(self._graph.host.reserve(), function, operands)
        self.before.append(step)
        return step.target

    def _leading_ones(self, writer: Writer, output: int) -> list[View]:
        return [self._graph.describe("unsqueeze", 0) for _ in range(writer.missing_dims[output])]

    def _call(self, writer: Writer, targets: tuple[int, ...]) -> Call:
        program = writer.program()
        operands = len(set(writer.inputs.values()) - self._graph.varying) + len(program.outputs)
        if operands > MAX_OPERANDS:
            refuse(f"expected at most {MAX_OPERANDS} inputs and outputs, but got {operands}")
        inputs = [
            x.slot if x.slot is not None else self._slot_of(x) for x in writer.inputs.values()
        ]
        return Call(program, tuple(inputs), targets)
