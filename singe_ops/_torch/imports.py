"""Registers with parts of torch that are slow to import, whenever the user's program loads them."""

import copy
import functools
import importlib.abc
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def when_imported(name: str, action: Callable[[], object], otherwise: str) -> None:
    """Runs `action` as soon as the module `name` is fully imported, which it may be already.

    If `action` fails, the import still succeeds, and a warning says what happens `otherwise`.
    """
    attempt = functools.partial(_attempt, name, action, otherwise)
    if name in sys.modules:
        importlib.import_module(name)  # waits, if another thread is still at it
        attempt()
    else:
        sys.meta_path.insert(0, _Watcher(name, attempt))


def _attempt(name: str, action: Callable[[], object], otherwise: str) -> None:
    try:
        action()
    except Exception as error:  # It uses private names of torch, which any release may change.
        message = f"singe_ops could not register with {name}, so {otherwise}: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class _Watcher(importlib.abc.MetaPathFinder, threading.local):
    """It stays installed, since a module may be looked for several times before it is loaded."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name = name
        self._action = action
        self._is_delegating = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_delegating:
            return None
        self._is_delegating = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_delegating = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                self._action()

            spec.loader = copy.copy(spec.loader)  # one loader may serve many modules
            spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec
