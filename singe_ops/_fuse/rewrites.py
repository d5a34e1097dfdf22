"""Moves views and gathers out of the middle of a computation, to its inputs or to its output."""

from collections.abc import Container

from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node, View
from singe_ops._fuse.shapes import are_equal

_RESHAPES = ("reshape", "flatten")


class Rewrites:
    def __init__(self, graph: Graph, stored: Container[Node]) -> None:
        self._graph = graph
        self._shapes = graph.shapes
        self._stored = stored
        self._moved_in: dict[Node, Node | None] = {}

    def at_inputs(self, node: Node) -> Node | None:
        """A view or a gather of an elementwise value, as that computation on its sources' ones."""
        if node not in self._moved_in:
            self._moved_in[node] = self._move_in(node)
        return self._moved_in[node]

    def at_output(self, node: Node) -> tuple[Node, list[View]]:
        """A value, and the reshapes that make `node` of it, where they cannot go to the inputs."""
        sources = node.shaped_sources
        first = next(filter(self._is_blocked_reshape, sources), None)
        if first is None or first.view is None:
            return node, []
        inner, view = first.arguments[0], first.view
        replacements = {first: inner}
        if len(sources) > 1:
            # Only the inverse of `flatten` is a view whatever the strides are.
            if view.kind != "flatten" or not self._have_one_shape(first, node):
                return node, []
            start, end = self._shapes.parameters(view)
            sizes = self._shapes.of(inner)[start : end + 1]
            if len(sizes) == 2 and type(sizes[0]) is int and sizes[0]:
                sizes = sizes[0], -1  # the view that `cat` takes, so that they are one input
            inverse = self._graph.describe("unflatten", start, *sizes)
            for source in sources:
                is_alike = source.view == view and self._have_one_shape(source.arguments[0], inner)
                viewed = source.arguments[0] if is_alike else self._viewed(source, node, inverse)
                if viewed is None:
                    return node, []
                replacements[source] = viewed
        result, views = self.at_output(self._graph.recomputed(node, replacements))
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
        if not (value and value.is_elementwise and value.rank and node.rank):
            return None
        replacements = {}
        for source in value.shaped_sources:
            if node.view:
                viewed = self._viewed(source, value, node.view)
            else:
                viewed = self._gathered(source, value, node)
            if viewed is None:
                return None
            replacements[source] = viewed
        return self._graph.recomputed(value, replacements)

    def _viewed(self, source: Node, whole: Node, view: View) -> Node | None:
        """What stands for `source` in that view of `whole`. None if it would take a copy.

        A source stays broadcast wherever it can, or its gradient would be stored at full size.
        """
        graph, kind = self._graph, view.kind
        missing = (whole.rank or 0) - (source.rank or 0)
        if kind == "contiguous":
            return graph.view(source, view) if source.is_in_memory else source
        if kind == "reshape":
            fits = self._is_at_hand(source) and self._have_one_shape(source, whole)
            return graph.view(source, view) if fits else None
        if kind in ("slice", "select", "flatten", "unflatten"):
            return self._viewed_along(source, whole, view, missing)
        if missing:
            sizes = [1] * missing + [-1] * (source.rank or 0)
            source = graph.view(source, graph.describe("expand", *sizes))
        return graph.view(source, view)

    def _viewed_along(self, source: Node, whole: Node, view: View, missing: int) -> Node | None:
        """For a view that changes only some adjacent dims."""
        graph, kind = self._graph, view.kind
        first, *rest = self._shapes.parameters(view)
        last = rest[0] if kind == "flatten" else first
        if last < missing:
            return source
        if first < missing or (kind == "select" and source.rank == 1):
            return None
        start, end = first - missing, last - missing + 1
        sizes = self._shapes.of(source)[start:end]
        if are_equal(sizes, self._shapes.of(whole)[first : last + 1]):
            if kind == "flatten" and not self._is_at_hand(source):
                return None
            rest = [end - 1] if kind == "flatten" else rest
            return graph.view(source, graph.describe(kind, start, *rest))
        if not are_equal(sizes, [1] * len(sizes)):
            return None
        count = {"select": 0, "unflatten": len(rest)}.get(kind, 1)
        views = [graph.describe("unsqueeze", start)] * (count - len(sizes))
        if count < len(sizes):
            views = [graph.describe("squeeze", *range(start + count, end))]
        return graph.view(source, *views)

    def _gathered(self, source: Node, whole: Node, gather: Node) -> Node | None:
        (dim,), shapes = gather.dims, self._shapes
        if (source.rank or 0) < -dim:
            return source
        size = shapes.of(source)[dim]
        if not are_equal([size], [shapes.of(whole)[dim]]):
            return source if size == 1 else None
        if not self._is_at_hand(source):
            return None
        return self._graph.gather(gather.operation, source, gather.arguments[1], dim)

    def _is_at_hand(self, node: Node) -> bool:
        """Whether a reshape or a gather of it needs no launch."""
        return node.is_in_memory or (node.operation == "view" and self.at_inputs(node) is not None)

    def _have_one_shape(self, a: Node, b: Node) -> bool:
        return a.sources == b.sources or are_equal(self._shapes.of(a), self._shapes.of(b))
