"""Finds and undoes a traced function's changes to Python state, which no call would repeat."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Collection
from typing import Any

import torch

_MISSING = object()
_REGISTRIES = ("_parameters", "_buffers", "_modules")


@dataclasses.dataclass
class _Record:
    name: str
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], object]
    delete: Callable[[Any], object]
    before: dict[Any, Any] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.before = self.read()

    def changes(self) -> list[tuple[Any, Any, Any]]:
        """Each key, with its old and its new value."""
        now = self.read()
        keys = self.before | now
        values = [(key, self.before.get(key, _MISSING), now.get(key, _MISSING)) for key in keys]
        return [(key, old, new) for key, old, new in values if old is not new]


class Snapshot:
    """Holds only what the function's code could change, since other threads may change the rest."""

    def __init__(self) -> None:
        self._records: list[_Record] = []

    def add_items(self, name: str, value: Any, keys: Collection[str] | None = None) -> None:
        """Those of a list, a set or a dict. With `keys`, only these."""
        if isinstance(value, dict):
            record = _Record(
                name,
                lambda: {k: x for k, x in list(value.items()) if keys is None or k in keys},
                value.__setitem__,
                value.__delitem__,
            )
        elif isinstance(value, list):
            record = _Record(
                name,
                lambda: dict(enumerate(value)),
                lambda index, item: value.__setitem__(slice(index, index + 1), [item]),
                lambda _: value.pop(),
            )
        else:
            record = _Record(
                name, lambda: dict.fromkeys(value), lambda item, _: value.add(item), value.remove
            )
        self._records.append(record)

    def add_attributes(self, name: str, value: Any, keys: Collection[str] | None) -> None:
        """With `keys`, only these."""
        own = getattr(value, "__dict__", None)
        if isinstance(own, dict):
            self.add_items(name, own, keys)
        if isinstance(value, torch.nn.Module):
            for registry in _REGISTRIES:
                self.add_items(name, vars(value).get(registry), keys)
        for base in value.__mro__ if isinstance(value, type) else type(value).__mro__:
            self._add_class(name, base, keys)
            if "__slots__" in vars(base) and not isinstance(value, type):
                members = vars(base).items()
                slots = [key for key, x in members if isinstance(x, types.MemberDescriptorType)]
                self.add_slots(name, value, [key for key in slots if keys is None or key in keys])

    def add_slots(self, name: str, value: object, keys: Collection[str]) -> None:
        def read() -> dict[str, Any]:
            found = {}
            for key in keys:
                with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                    found[key] = object.__getattribute__(value, key)
            return found

        self._records.append(
            _Record(
                name,
                read,
                lambda key, item: object.__setattr__(value, key, item),
                lambda key: object.__delattr__(value, key),
            )
        )

    def _add_class(self, name: str, kind: type, keys: Collection[str] | None) -> None:
        self._records.append(
            _Record(
                name,
                lambda: {k: x for k, x in list(vars(kind).items()) if keys is None or k in keys},
                lambda key, item: setattr(kind, key, item),
                lambda key: delattr(kind, key),
            )
        )

    def first_change(self, stands_for: Callable[[Any, Any], bool]) -> str | None:
        """`self.total += x` stores a stand-in for the tensor that was there, which is no change."""
        for record in self._records:
            if not all(stands_for(new, old) for _, old, new in record.changes()):
                return record.name
        return None

    def restore(self) -> None:
        for record in self._records:
            for key, old, _ in record.changes():
                if old is _MISSING:
                    record.delete(key)
                else:
                    record.write(key, old)
