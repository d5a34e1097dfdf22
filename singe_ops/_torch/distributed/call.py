"""A call of an op, with its arguments by name and its tensors by role."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

# The destinations whose old values do not matter. An op reads its other destinations too.
_OVERWRITTEN = ("out", "dst", "updated")


@dataclasses.dataclass(frozen=True)
class Call:
    op: OpOverload
    arguments: dict[str, Any]  # all of them, in the schema's order

    @classmethod
    def bind(cls, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        defaults = _defaults(op)
        return cls(op, {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs})

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def name(self) -> str:
        return self.op._opname

    @functools.cached_property
    def operands(self) -> list[Tensor]:
        """The tensors that the op reads."""
        return _tensors_in(self[name] for name in self.arguments if name not in _OVERWRITTEN)

    @functools.cached_property
    def destinations(self) -> list[Tensor]:
        """The tensors that the op writes."""
        return _tensors_in(self[name] for name in _written(self.op))

    def replace(self, **arguments: Any) -> "Call":
        return Call(self.op, self.arguments | arguments)

    def with_tensors(self, operands: Iterable[Tensor], destinations: Iterable[Tensor]) -> "Call":
        """The same call on other tensors. One that has both roles is taken from `operands`."""
        read, overwritten = iter(operands), iter(destinations)
        arguments: dict[str, Any] = {}
        for name, value in self.arguments.items():
            source = overwritten if name in _OVERWRITTEN else read
            if isinstance(value, list):
                arguments[name] = [next(source) if isinstance(x, Tensor) else x for x in value]
            else:
                arguments[name] = next(source) if isinstance(value, Tensor) else value
        return Call(self.op, arguments)

    def run(self) -> list[Tensor]:
        """Gives the results: the destinations, and then the new tensors."""
        returned = self.op(**self.arguments)
        return self.destinations + (
            [] if _returns_destination(self.op) else _tensors_in([returned])
        )

    def returned(self, results: list[Tensor]) -> Tensor | Sequence[Tensor] | None:
        """What the op returns, out of results such as `run` gives."""
        returns = self.op._schema.returns
        if len(returns) != 1:
            return tuple(results) if returns else None
        is_list = returns[0].type.kind() == "ListType"
        return results[len(self.destinations) :] if is_list else results[0]


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, Tensor)]


@functools.cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


@functools.cache
def _written(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.alias_info]


@functools.cache
def _returns_destination(op: OpOverload) -> bool:
    return any(result.alias_info for result in op._schema.returns)
