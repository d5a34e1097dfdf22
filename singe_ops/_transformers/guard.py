"""Notices when another library replaces a function that the patch stands in for."""

import sys
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

from singe_ops._transformers.fingerprint import undecorated
from singe_ops._transformers.known_code import UnrecognisedError, require


class Function(NamedTuple):
    """A function that stock code looks up in a class or a Python module at every call."""

    owner: Any
    name: str
    roles: tuple[str, ...] = ()
    """Its code must be known in one of these. Without any, it need only be its owner's own."""


class Guard:
    """`check` reads the code of some functions, and `holds` says whether they are still in place.

    `holds` only compares identities. That is cheap enough for every call, and Dynamo turns it into
    guards of its own.
    """

    def __init__(self, *functions: Function) -> None:
        self._functions = functions
        self._checked: tuple[tuple[Any, str, object], ...] = ()

    def check(self) -> str | None:
        """Why the functions are not what the patch expects, or None if they are."""
        try:
            self._checked = tuple((f.owner, f.name, _recognised(f)) for f in self._functions)
        except UnrecognisedError as error:
            return str(error)  # What was checked earlier may yet be put back.
        return None

    def holds(self) -> bool:
        for owner, name, function in self._checked:
            if getattr(owner, name) is not function:
                return False
        return len(self._checked) > 0


def role_of_class(cls: Any, *roles: str) -> str:
    """Which of the roles a call of a `cls` plays. Raises `UnrecognisedError` if none."""
    role = require(cls.forward, *roles)
    _recognised(Function(cls, "forward"))
    if not cls.__call__.__module__.startswith(("torch.nn.", "transformers.")):
        raise UnrecognisedError(f"{cls.__name__} has a __call__ of its own")
    return role


def _recognised(expected: Function) -> object:
    owner, name, roles = expected
    function = getattr(owner, name, None)
    if function is None:
        raise UnrecognisedError(f"{owner.__name__} has no {name}")
    if roles:
        require(function, *roles)
    if not _is_defined_by(owner, name, undecorated(function)):
        raise UnrecognisedError(f"something else has replaced {owner.__name__}.{name}")
    return function


def _is_defined_by(owner: Any, name: str, function: Any) -> bool:
    """Even an exact copy will not do, for it finds its helpers in another module."""
    if getattr(function, "__name__", None) != name:
        return False
    if isinstance(function, BuiltinFunctionType):
        return function.__module__ in ("torch", "torch._C._nn")
    if isinstance(owner, ModuleType):
        homes = [owner]
    else:
        homes = [
            sys.modules[cls.__module__] for cls in owner.__mro__ if cls.__module__ in sys.modules
        ]
    return any(getattr(function, "__globals__", None) is vars(home) for home in homes)
