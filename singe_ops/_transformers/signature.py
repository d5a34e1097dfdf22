"""Takes arguments as the stock `forward` does, whatever this release of transformers calls them."""

import inspect
from collections.abc import Callable
from typing import Any

from singe_ops._transformers.fingerprint import closure_of, decorators_and_body


class Signature:
    """A method's parameters after `self`. `inspect.Signature.bind` is too slow for decoding."""

    def __init__(self, method: Callable[..., Any]) -> None:
        *decorators, body = decorators_and_body(method)
        _, *parameters = inspect.signature(body).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = tuple(p.name for p in named)
        self._defaults = {p.name: p.default for p in named if p.default is not p.empty}
        # `deprecate_kwarg` keeps a renamed keyword working under its old name.
        self._renamed = tuple(
            (settings["old_name"], settings["new_name"])
            for settings in map(closure_of, decorators)
            if settings.get("old_name") and settings.get("new_name")
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by its present name, with defaults filled in and unknown ones kept."""
        bound = {**self._defaults, **kwargs}
        for index, value in enumerate(args):
            bound[self.names[index]] = value
        for old, new in self._renamed:
            if old in bound:
                value = bound.pop(old)
                if new not in kwargs:
                    bound[new] = value
        return bound
