"""Refuses to trace through a module that has hooks, and makes a trace check that it still has none.

Hooks exist for their side effects, which a trace would not repeat.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules import module as modules

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.host import Host
from singe_ops._unobserved import restoring

_R = TypeVar("_R")

_GLOBAL_PRE_HOOKS: Any = modules._global_forward_pre_hooks


def without_hooks(host: Host, slot_of: Callable[[object], int], action: Callable[[], _R]) -> _R:
    """Only a hook can tell which modules `action` calls, and this one runs before all others."""
    thread = threading.get_ident()

    def on_call(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread:
            slot = slot_of(module)
            host.check(_require_no_hooks, slot, slot)

    def run() -> _R:
        _GLOBAL_PRE_HOOKS[on_call] = on_call
        _GLOBAL_PRE_HOOKS.move_to_end(on_call, last=False)
        return action()

    return restoring(lambda: _GLOBAL_PRE_HOOKS.pop(on_call, None), run)


def _require_no_hooks(module: nn.Module, _: object) -> None:
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or (_GLOBAL_PRE_HOOKS and not all(map(callable, list(_GLOBAL_PRE_HOOKS))))
    ):
        refuse(f"cannot fuse a call of a {type(module).__name__} that has hooks, or global ones")
