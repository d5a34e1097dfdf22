"""Which of a function's tensors share memory, and so see one another's updates."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.host import is_same
from singe_ops._fuse.nodes import Node, View
from singe_ops._fuse.schedule import Schedule
from singe_ops._fuse.settings import pin_answer
from singe_ops._fuse.steps import DETACHES, MAY_COPY
from singe_ops._fuse.values import Value


class Write(NamedTuple):
    """An update of the tensor in `slot`, through `views`."""

    slot: int
    views: tuple[View, ...]
    node: Node


class Memory:
    def __init__(self, graph: Graph, aliases: dict[int, int]) -> None:
        self.inputs: dict[int, Value] = {}
        self.aliased = (*aliases, *aliases.values())
        self._graph = graph
        self._aliases = aliases
        self._slots: dict[int, int] = {}  # of the inputs, by their ids
        self._views: dict[int, list[Value]] = collections.defaultdict(list)  # by the whole's id
        self._writes: dict[int, dict[tuple[View, ...], Node]] = {}  # in the order of their turns

    def input(self, slot: int) -> Value:
        if slot not in self.inputs:
            tensor = self._graph.host.values[slot]
            with torch._C.DisableTorchFunction():
                node = self._graph.tensor(slot, tensor.dtype, tensor.ndim)
            self.inputs[slot] = Value.of_input(node, self._graph.host, slot)
            self._slots[id(self.inputs[slot])] = slot
        return self.inputs[slot]

    def view(self, value: Value, views: Sequence[View]) -> Value:
        whole, chain = value.whole, (*value.views, *views)
        # What was last written through these very views needs no copy of the whole to be read.
        last = list(self._writes.get(self._slots.get(id(whole), -1), {}).items())[-1:]
        is_last = last and last[0][0] == chain
        result = Value.of(last[0][1] if is_last else self._graph.view(value.node, *views))
        result.viewed, result.views = whole, chain
        result.maybe_copy = result if any(x.kind in MAY_COPY for x in views) else value.maybe_copy
        self._views[id(whole)].append(result)
        return result

    def picked(self, value: Value, node: Node) -> Value:
        """`node` is a copy of a part of `value`, where torch would give a view."""
        result, whole = Value.of(node), value.whole
        result.picked_from = whole, whole.node
        return result

    def readable(self, value: Value) -> Value:
        if value.is_stale:
            refuse(
                "cannot tell whether an update reaches this tensor through `reshape`, `flatten` "
                "or `contiguous`, which may give a copy; use `view` or `clone`"
            )
        if source := value.whole.picked_from:
            whole, node = source
            if self.readable(whole).node is not node:
                refuse("cannot fuse an update that reaches `x[i]` for a 0-d `i`; use `clone`")
        return value

    def write(self, destination: Value, node: Node) -> None:
        graph, whole, views = self._graph, destination.whole, destination.views
        slot, maybe_copy = self._slots.get(id(whole)), destination.maybe_copy
        if whole.picked_from:
            refuse("cannot fuse an update through `x[i]` for a 0-d `i`; use a number or `clone`")
        if any(x.kind == "expand" for x in views) or (maybe_copy is not None and slot is not None):
            refuse(
                "cannot fuse an update through `expand`, or through `reshape`, `flatten` or "
                "`contiguous`, which may give a copy; use `view` or `clone`"
            )
        if maybe_copy is not None:
            self._take_for_a_copy(maybe_copy)
            self.write(destination, node)
            return
        if any(view.kind in DETACHES for view in views):
            self._require_no_gradient(node)
        new = node
        if views:
            if slot in self.aliased:
                refuse("an updated tensor overlaps another; clone one of them first", RuntimeError)
            counts = graph.shapes.slot_of(tuple((kind, len(rest)) for kind, rest in views))
            parameters = (counts, *(slot for view in views for slot in view.parameters))
            new = graph.step(View("scatter", parameters), [whole.node, node])
        self._assign(whole, new)
        for view in self._views[id(whole)]:
            if view.views == views:
                view.node = node
        if slot is None:
            return
        if views:
            self._writes.setdefault(slot, {}).pop(views, None)
            self._writes[slot][views] = node
            return
        aliases = self._aliases_of(slot)
        for other in aliases:
            if other != slot:
                self._assign(self.input(other), self._with_rank_of(node, other))
        self._writes[aliases[0]] = {(): self.inputs[aliases[0]].node}

    def writes(self) -> list[Write]:
        slots = [slot for slot in self.inputs if slot in self._writes]
        return [Write(slot, *pair) for slot in slots for pair in self._writes[slot].items()]

    def schedule(self, schedule: Schedule, returned: Sequence[Value]) -> dict[int, int]:
        """Has the updates and the `returned` tensors computed. Gives the latter's slots, by id."""
        wholes = [value.whole for value in returned]
        new = {id(whole): whole.node for whole in wholes if id(whole) not in self._slots}
        computed = schedule.compute([write.node for write in self.writes()], list(new.values()))
        slots = self._slots | dict(zip(new, computed, strict=True))
        sharers = collections.Counter(map(id, wholes))
        for value, whole in zip(returned, wholes, strict=True):
            views = value.views
            # A new tensor may have other strides than torch's, and a copy will do if it is alone.
            if id(whole) in new and sharers[id(whole)] == 1:
                views = tuple(
                    View("reshape", x.parameters) if x.kind == "view" else x for x in views
                )
            slots[id(value)] = schedule.viewed(slots[id(whole)], views, schedule.after)
        return slots

    def needs_buffers(self, schedule: Schedule) -> bool:
        """Whether its last call cannot write the updates as it goes."""
        writes = self.writes()
        outputs = schedule.last.program.outputs[: len(writes)] if schedule.last else ()
        if len(writes) > len(self._writes) or any(output.squeezed for output in outputs):
            return True
        graph = self._graph
        written = {graph.view(graph.tensors[slot], *views) for slot, views, _ in writes}
        has_views = any(write.views for write in writes)
        for node in schedule.last_inputs:
            whole = node
            while whole.operation == "view":
                whole = whole.arguments[0]
            is_updated = whole.slot in self._writes or whole.slot in self.aliased
            if is_updated and node not in written and (has_views or node is not whole):
                return True
        return False

    def _take_for_a_copy(self, copy: Value) -> None:
        """Whether it is one makes no difference, if only it and its views are used again."""
        whole, steps = copy.whole, len(copy.views)
        for sharer in (whole, *self._views.pop(id(whole))):
            sharer.is_stale = sharer.maybe_copy is not copy
            if not sharer.is_stale:
                sharer.viewed, sharer.views, sharer.maybe_copy = None, sharer.views[steps:], None
                if sharer is not copy:
                    sharer.viewed = copy
                    self._views[id(copy)].append(sharer)

    def _assign(self, whole: Value, node: Node) -> None:
        whole.node = node
        for view in self._views[id(whole)]:
            view.is_stale = view.maybe_copy is not None
            view.node = self._graph.view(node, *view.views)

    def _with_rank_of(self, node: Node, slot: int) -> Node:
        """`node` as seen through an input whose shape differs only in leading ones."""
        graph, like = self._graph, self._graph.tensors[slot]
        extra = (node.rank or 0) - (like.rank or 0)
        if extra > 0:
            return graph.view(node, graph.describe("squeeze", *range(extra)))
        return graph.apply("expand", node, like) if extra else node

    def _aliases_of(self, slot: int) -> list[int]:
        """The slots that hold the same elements, and that one, with the most dims first."""
        first = self._aliases.get(slot, slot)
        slots = [first, *(other for other in self._aliases if self._aliases[other] == first)]
        with torch._C.DisableTorchFunction():
            return sorted(slots, key=lambda other: -self._graph.host.values[other].ndim)

    def _require_no_gradient(self, root: Node) -> None:
        """In torch it would reach one detached tensor, and not the others that share its memory."""
        host, pending, seen = self._graph.host, [root], set()
        pin_answer(host, torch.is_grad_enabled)
        while pending and torch.is_grad_enabled():
            node = pending.pop()
            if node in seen or node.operation == "detach" or node.is_view(*DETACHES, "seed"):
                continue
            seen.add(node)
            pending += node.arguments[: len(node.operands)]
            is_input = node.takes_tensor and node.slot is not None
            if is_input and host.pin(host.apply(getattr, node.slot or 0, "requires_grad"), is_same):
                refuse("cannot write a value that needs gradients to a detached tensor; detach it")
