"""Errors that point at the user's line."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals belongs to torch or to this package."""
    return str(namespace.get("__name__")).partition(".")[0] in ("torch", "singe_ops")


def refuse(reason: str, error: type[Exception] = NotImplementedError) -> NoReturn:
    frame = inspect.currentframe()
    while frame and frame.f_back and is_library(frame.f_globals):
        frame = frame.f_back
    place = f" (at {frame.f_code.co_filename}:{frame.f_lineno})" if frame else ""
    raise error(f"singe_ops.fuse: {reason}{place}") from None


def require(condition: bool, expected: str, error: type[Exception] = RuntimeError) -> None:
    """For what torch refuses too."""
    if not condition:
        refuse(f"expected {expected}", error)
