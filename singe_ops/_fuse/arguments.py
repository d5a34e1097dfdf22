"""Takes a function's arguments and results apart into leaves, and puts them together again."""

import collections
import enum
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.immutable_collections import immutable_dict

# The shape of a result: None for a leaf, or a container's type and the layouts of its items.
# Python's own types go by name, since Dynamo cannot take them for constants.
Layout: TypeAlias = "tuple[str | type, tuple[Layout, ...]] | None"

_CONTAINERS: dict[str | type, type] = {
    kind.__name__: kind for kind in (tuple, list, dict, collections.OrderedDict)
}
_RETURN_TYPES: tuple[type, ...] = tuple(torch.return_types.all_return_types)
# Any other kind of dict may behave in its own way, so it counts as an object.
DICTS: dict[type, str] = {
    dict: "dict",
    immutable_dict: "dict",  # as it comes out of a compiled graph
    collections.OrderedDict: "OrderedDict",
}

# A trace is made for each value of these.
OPTIONS = (type(None), bool, str, torch.dtype, torch.device)
INTEGERS = (numbers.Integral, torch.SymInt)
REALS = (numbers.Real, torch.SymFloat)


def flatten(values: Iterable[Any], leaves: list[Any]) -> tuple[Hashable, ...]:
    """Returns the signature of `values`, and appends their tensors, numbers and other objects."""
    signature: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is float or kind is int:
            signature.append(kind)
            leaves.append(value)
        elif kind is Tensor or isinstance(value, Tensor):
            signature.append((value.dtype, value.ndim))
            leaves.append(value)
        elif isinstance(value, OPTIONS):
            signature.append(value)
        elif isinstance(value, (tuple, list)):
            signature.append((kind, flatten(value, leaves)))
        elif kind in DICTS:
            signature.append((kind, tuple(value), flatten(value.values(), leaves)))
        elif number := parameter_type(value):
            signature.append(number)
            leaves.append(plain_number(value))
        else:
            signature.append(kind)
            leaves.append(value)
    return tuple(signature)


def substitute(value: Any, leaves: Iterator[Any]) -> Any:
    """`value`, with the next of `leaves` in the place of each leaf that `flatten` finds."""
    if isinstance(value, OPTIONS):
        return value
    if isinstance(value, (tuple, list)):
        items = [substitute(item, leaves) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) in DICTS:
        pairs = [(key, substitute(item, leaves)) for key, item in value.items()]
        return _CONTAINERS[DICTS[type(value)]](pairs)
    return next(leaves)


def layout_of(result: Any, leaves: list[Any]) -> Layout:
    """Returns the layout of `result`, and appends its leaves, a dict's keys among them."""
    if type(result) in DICTS:
        return DICTS[type(result)], tuple(layout_of(pair, leaves) for pair in result.items())
    if isinstance(result, (tuple, list)):
        plain = "list" if isinstance(result, list) else "tuple"
        is_named = hasattr(result, "_fields") or isinstance(result, _RETURN_TYPES)
        kind = type(result) if is_named else plain
        return kind, tuple(layout_of(item, leaves) for item in result)
    leaves.append(result)
    return None


def assemble(layout: Layout, leaves: Iterator[Any]) -> Any:
    """The inverse of `layout_of`."""
    if layout is None:
        return next(leaves)
    kind, parts = layout
    items = [next(leaves) if part is None else assemble(part, leaves) for part in parts]
    if isinstance(kind, str):
        return _CONTAINERS[kind](items)
    arguments = [items] if issubclass(kind, _RETURN_TYPES) else items
    return kind(*arguments)


def assembler(layout: Layout) -> Callable[[Sequence[Any]], Any]:
    """`assemble` for one layout, without a Python call for the usual ones."""
    if layout is None:
        return operator.itemgetter(0)
    kind, parts = layout
    if kind in ("tuple", "list") and not any(parts):
        return _CONTAINERS[kind]
    return lambda leaves: assemble(layout, iter(leaves))


def number_type(value: object) -> type | None:
    """Which of Python's numbers `value` is, counting NumPy's and torch's symbolic ones."""
    if isinstance(value, bool):
        return bool
    if isinstance(value, INTEGERS):
        return int
    if isinstance(value, REALS):
        return float
    return complex if isinstance(value, numbers.Complex) else None


def parameter_type(value: object) -> type | None:
    """`number_type`, for an argument. A member of an `IntEnum` has to keep its identity."""
    return None if isinstance(value, enum.Enum) else number_type(value)


def plain_number(value: Any) -> Any:
    """Python's number for one of NumPy's or an enum's. Anything else is returned as it is."""
    kind = number_type(value)
    return kind(value) if kind and isinstance(value, numbers.Complex) else value
