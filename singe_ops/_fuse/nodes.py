"""The values of a traced function, in the shapes that the function sees."""

import dataclasses
import itertools
from typing import NamedTuple

from singe_ops._program import graph as programs

_serial_numbers = itertools.count()


class View(NamedTuple):
    """A function of `steps.STEPS`, and the slots of what it takes after its tensors."""

    kind: str
    parameters: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Node(programs.Node):
    """A node of a program, or a step that the host takes between programs.

    A reduction keeps its dims, and a `squeeze` view drops them.
    """

    arguments: tuple["Node", ...]
    rank: int | None = None  # None for a number
    slot: int | None = None  # of an input, or of an iota's length
    view: View | None = None  # of a step on the host
    operands_sources: frozenset["Node"] | None = None  # of an elementwise node
    inputs: frozenset[tuple[int, int]] = frozenset()  # the rank and slot of each tensor behind it
    order: int = dataclasses.field(init=False, default_factory=lambda: next(_serial_numbers))

    @property
    def is_elementwise(self) -> bool:
        return self.operands_sources is not None

    @property
    def sources(self) -> frozenset["Node"]:
        """The nearest nodes that are not elementwise, whose shapes broadcast to its own."""
        if self.operands_sources is not None:
            return self.operands_sources
        return frozenset() if self.rank is None else frozenset([self])

    @property
    def shaped_sources(self) -> list["Node"]:
        """Those that have dims."""
        return [source for source in in_order(self.sources) if source.rank]

    @property
    def is_in_memory(self) -> bool:
        """Whether it is an input, a step's own result or a view of one, and not a program's."""
        if self.operation == "view":
            return self.arguments[0].is_in_memory
        return self.takes_tensor or self.operation == "step"

    def is_view(self, *kinds: str) -> bool:
        return self.view is not None and self.view.kind in kinds


def in_order(nodes: "frozenset[Node] | set[Node]") -> list[Node]:
    """Each after its arguments."""
    return sorted(nodes, key=lambda node: node.order)
