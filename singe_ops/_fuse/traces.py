"""Keeps the traces of a function, and picks one for each call."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from singe_ops._fuse.aliases import Aliases
from singe_ops._fuse.arguments import flatten
from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import MAX_VARYING
from singe_ops._fuse.settings import settings
from singe_ops._fuse.shortcut import Shortcut, no_shortcut, write_shortcut
from singe_ops._fuse.trace import Trace
from singe_ops._fuse.tracing import trace_call

# One signature has several traces if the function branches on numbers, or what it captures changes.
_MAX_TRACES = 32

# A compiled graph can refer to a function only by a constant.
traces_by_name: "weakref.WeakValueDictionary[str, Traces]" = weakref.WeakValueDictionary()


class Traces:
    """The traces of one function. Threads may race to add one: at worst it is made twice."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = os.urandom(16).hex()
        self.shortcut: Shortcut = no_shortcut  # to the trace that was selected last
        self._shortcut_to = functools.lru_cache(_MAX_TRACES)(write_shortcut)
        self._by_signature: dict[Hashable, tuple[Trace, ...]] = {}
        traces_by_name[self.name] = self

    def select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, list[Any]]:
        """The trace that fits a call, and the slots of its host program."""
        leaves: list[Any] = []
        positional = (flatten(args, leaves), settings())
        signature = (positional, flatten([kwargs], leaves)) if kwargs else positional
        trace, slots = self._find(signature, (args, kwargs), leaves, ())
        if trace.updated and (aliases := trace.aliases(slots)):
            return self._find((signature, aliases), (args, kwargs), leaves, aliases)
        if not kwargs:
            self.shortcut = self._shortcut_to(trace, *positional)
        return trace, slots

    def _find(
        self,
        signature: Hashable,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        leaves: list[Any],
        aliases: Aliases,
    ) -> tuple[Trace, list[Any]]:
        known = self._by_signature.get(signature, ())
        for trace in known:
            if (slots := trace.host.run(leaves)) is not None:
                return trace, slots
        usual_constants = known[0].constants if known else None
        trace = trace_call(self.function, arguments, leaves, aliases, usual_constants)
        if (slots := trace.host.run(leaves)) is None:
            refuse("the function changes a value that it reads, which only tracing would repeat")
        if len(known) == _MAX_TRACES and not trace.constants <= known[0].constants:
            refuse(
                f"expected at most {MAX_VARYING} captured numbers that keep changing, since more "
                "need a kernel for each call; pass them in a tensor"
            )
        self._by_signature[signature] = (trace, *known[: _MAX_TRACES - 1])
        return trace, slots
