"""Errors that point at the user's line."""

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

_R = TypeVar("_R")


class _LastRefusal(threading.local):
    message: str | None = None


_last_refusal = _LastRefusal()


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals belongs to torch or to this package."""
    return str(namespace.get("__name__")).partition(".")[0] in ("torch", "singe_ops")


def refuse(reason: str, error: type[Exception] = NotImplementedError) -> NoReturn:
    frame = inspect.currentframe()
    while frame and frame.f_back and is_library(frame.f_globals):
        frame = frame.f_back
    place = f" (at {frame.f_code.co_filename}:{frame.f_lineno})" if frame else ""
    message = f"singe_ops.fuse: {reason}{place}"
    if error is NotImplementedError:
        _last_refusal.message = message
    raise error(message) from None


def without_fallbacks(action: Callable[[], _R]) -> _R:
    """Raises a refusal that `action` catches, since the unfused function would not have met it."""
    _last_refusal.message = None
    result = action()
    if _last_refusal.message:
        raise NotImplementedError(_last_refusal.message)
    return result


def require(condition: bool, expected: str, error: type[Exception] = RuntimeError) -> None:
    """For what torch refuses too."""
    if not condition:
        refuse(f"expected {expected}", error)
