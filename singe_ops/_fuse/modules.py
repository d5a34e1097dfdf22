"""Makes the fused version of a module, which is a module too."""

from collections.abc import Callable
from typing import Any

from torch import nn


def fused_module(module: nn.Module, fuse: Callable[[Any], Any]) -> nn.Module:
    """It shares all of its state with `module`, and differs only in its class's `forward`."""
    if "forward" in vars(module):
        raise TypeError(
            f"singe_ops.fuse: expected a module that runs its class's forward, but this "
            f"{type(module).__name__} has one of its own; fuse that one"
        )
    fused = _blank(type(module), fuse)
    object.__setattr__(fused, "__dict__", vars(module))
    return fused


def _blank(base: type[nn.Module], fuse: Callable[[Any], Any]) -> nn.Module:
    """Each gets a class, and so its own traces, however many layers differ in their numbers."""
    base = vars(base).get("_unfused_class", base)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """For pickle and deepcopy, which cannot find this class by its name."""
        return _blank, (base, fuse), getattr(self, "__getstate__", vars(self).copy)()

    members = {"forward": fuse(base.forward), "__reduce_ex__": reduce, "_unfused_class": base}
    kind: type[nn.Module] = type(base.__name__, (base,), members)
    return object.__new__(kind)
