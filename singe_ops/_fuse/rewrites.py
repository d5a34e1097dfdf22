"""Moves views out of the middle of a computation, to its inputs or to its output."""

import dataclasses
from collections.abc import Container, Mapping

from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node, View, in_order
from singe_ops._fuse.shapes import are_equal

_RESHAPES = ("reshape", "flatten")


class Rewrites:
    def __init__(self, graph: Graph, stored: Container[Node]) -> None:
        self._graph = graph
        self._shapes = graph.shapes
        self._stored = stored
        self._moved_in: dict[Node, Node | None] = {}

    def at_inputs(self, node: Node) -> Node | None:
        """A view of an elementwise value, as that computation on views of its sources."""
        if node not in self._moved_in:
            self._moved_in[node] = self._move_in(node)
        return self._moved_in[node]

    def at_output(self, node: Node) -> tuple[Node, list[View]]:
        """A value, and the reshapes that make `node` of it, where they cannot go to the inputs."""
        sources = [source for source in in_order(node.sources) if source.rank]
        blocked = [source for source in sources if self._is_blocked_reshape(source)]
        if not blocked or not blocked[0].view:
            return node, []
        first, view = blocked[0], blocked[0].view
        inner = first.arguments[0]
        replacements = {first: inner}
        if len(sources) > 1:
            # Only the inverse of `flatten` is a view whatever the strides are.
            if view.kind != "flatten" or not self._have_one_shape(first, node):
                return node, []
            start, end = self._shapes.parameters(first)
            sizes = self._shapes.of(inner)[start : end + 1]
            inverse = self._graph.describe("unflatten", start, *sizes)
            for source in sources:
                is_alike = source.view == view and self._have_one_shape(source.arguments[0], inner)
                replacements[source] = (
                    source.arguments[0] if is_alike else self._viewed(source, node, inverse)
                )
        result, views = self.at_output(self._replacing(node, replacements, inner.rank))
        return result, [*views, view]

    def _is_blocked_reshape(self, node: Node) -> bool:
        if not node.is_view(*_RESHAPES) or node.is_in_memory or node.arguments[0] in self._stored:
            return False
        return bool(node.arguments[0].rank) and not self.at_inputs(node)

    def _move_in(self, node: Node) -> Node | None:
        value: Node | None = node.arguments[0]
        if value and value.operation == "view":
            value = self.at_inputs(value)
        # A 0-d value promotes in its own way, so a view cannot move to or from one.
        if not (value and value.is_elementwise and value.rank and node.rank and node.view):
            return None
        sources = [source for source in in_order(value.sources) if source.rank]
        if node.is_view("contiguous"):
            views = {x: self._graph.view(x, node.view) for x in sources if x.is_in_memory}
            return self._replacing(value, views, None)
        if any(source.operation == "iota" for source in sources):
            return None
        # A reshape of a source that is broadcast would copy it.
        if node.is_view(*_RESHAPES) and not all(
            (source.is_in_memory or self._moves_in(source)) and self._have_one_shape(source, value)
            for source in sources
        ):
            return None
        views = {source: self._viewed(source, value, node.view) for source in sources}
        return self._replacing(value, views, node.rank)

    def _moves_in(self, node: Node) -> bool:
        return node.operation == "view" and self.at_inputs(node) is not None

    def _have_one_shape(self, a: Node, b: Node) -> bool:
        return a.sources == b.sources or are_equal(self._shapes.of(a), self._shapes.of(b))

    def _viewed(self, source: Node, whole: Node, view: View) -> Node:
        if not self._have_one_shape(source, whole):
            source = self._graph.view(
                source, self._graph.describe("expand", *self._shapes.of(whole))
            )
        return self._graph.view(source, view)

    def _replacing(self, root: Node, sources: Mapping[Node, Node], rank: int | None) -> Node:
        """`root` computed from other `sources`, which all have `rank` dims if that is given."""
        found, pending = set(), [root]
        while pending:
            node = pending.pop()
            if node.is_elementwise and node.rank and node not in found:
                found.add(node)
                pending += node.arguments
        copies = dict(sources)
        for node in in_order(found):
            arguments = tuple(copies.get(argument, argument) for argument in node.arguments)
            copies[node] = dataclasses.replace(
                node,
                arguments=arguments,
                rank=rank or node.rank,
                operands_sources=frozenset().union(*(x.sources for x in arguments)),
            )
            if node in self._graph.rounded:
                self._graph.rounded.add(copies[node])
        return copies[root]
