"""Takes arguments as the stock `forward` does, whatever this release of transformers calls them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from singe_ops._transformers.fingerprint import closure_of, decorators_and_body


class ArgumentBinder:
    """Turns a call of the method `stock` into one of `fused`.

    `fused` takes the first parameters of `stock` by position, and any others by their stock names.
    `order` says which parameters it takes by position, if not the first.
    `inspect.Signature.bind` is too slow for decoding.
    """

    def __init__(
        self, stock: Callable[..., Any], fused: Callable[..., Any], order: Sequence[int] | None
    ) -> None:
        *decorators, body = decorators_and_body(stock)
        named = _named_parameters(body)
        self._names = tuple(p.name for p in named)
        self._positional = tuple(p.name for p in named if p.kind is not p.KEYWORD_ONLY)
        order = order or range(len(_named_parameters(fused)))
        self._leading = tuple(self._names[index] for index in order)
        self._defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self._takes_any_keyword = inspect.getfullargspec(body).varkw is not None
        # `deprecate_kwarg` renames these, and warns.
        closures = map(closure_of, decorators)
        self._deprecated = tuple(each["old_name"] for each in closures if "old_name" in each)

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]] | None:
        """The arguments for `fused`, or None for a call that `stock` would refuse or warn of."""
        if not kwargs and len(args) == len(self._names) and self._names == self._leading:
            return args, kwargs
        if len(args) > len(self._positional):
            return None
        bound = {**self._defaults, **kwargs}
        for index, value in enumerate(args):
            name = self._positional[index]
            if name in kwargs:
                return None
            bound[name] = value
        for name in self._names:
            if name not in bound:
                return None
        for name in self._deprecated:
            if name in kwargs:
                return None
        if len(bound) > len(self._names) and not self._takes_any_keyword:
            return None
        return [bound.pop(name) for name in self._leading], bound


def _named_parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    _, *parameters = inspect.signature(method).parameters.values()
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
