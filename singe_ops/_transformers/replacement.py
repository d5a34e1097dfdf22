"""How a module is patched: it becomes an instance of a subclass with another `forward`.

Its parameters, buffers, hooks and config stay as they are, and so does the class it came from.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar

from torch import nn
from torch.nn.modules import module as global_hooks

from singe_ops._transformers.known_code import UnrecognisedError

# Where an instance may hold a `forward` of its own. accelerate wraps the first, and keeps the
# original in the second.
_FORWARD_ATTRIBUTES = ("forward", "_old_forward")


class Replacement(nn.Module):
    """A mixin that goes before a transformers class, whose `forward` it replaces."""

    summary: ClassVar[str]
    """What it runs, for the report."""
    stock: ClassVar[Any]
    """The class that it was mixed with."""

    _modules: dict[str, Any]

    @classmethod
    def adapt(cls) -> None:
        """Checks the code of `stock`, and takes from it what `forward` needs.

        Raises `UnrecognisedError` unless that code is what `forward` was written to match.
        """
        raise NotImplementedError

    @classmethod
    def check(cls, module: Any) -> None:
        """Raises `UnrecognisedError` if this one instance cannot be replaced."""

    def caveat(self) -> str | None:
        """Which part of this module still runs stock code, and why."""
        return None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one has none of its own.
        return _new_instance, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


def replace(module: nn.Module, mixin: type[Replacement]) -> None:
    """Makes `module` run `mixin`, or raises `UnrecognisedError` and leaves it as it was."""
    own_forward = vars(module).get("_old_forward", vars(module).get("forward"))
    if own_forward is not None and not _is_class_forward(own_forward, module):
        raise UnrecognisedError("something else has replaced the forward of this instance")
    subclass = _subclass(mixin, type(module))
    subclass.adapt()
    subclass.check(module)
    _change_class(module, subclass)


def restore(module: Replacement) -> None:
    _change_class(module, module.stock)


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` alone, so that it may be fused away."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
    )


_subclasses: dict[type, type[Replacement]] = {}


def _subclass(mixin: type[Replacement], stock: type) -> type[Replacement]:
    """It keeps the name, by which transformers and accelerate find layers to shard."""
    if stock not in _subclasses:
        namespace = {"stock": stock, "__module__": mixin.__module__}
        _subclasses[stock] = type(stock.__name__, (mixin, stock), namespace)
    return _subclasses[stock]


def _new_instance(mixin: type[Replacement], stock: type) -> object:
    """Whoever unpickles may have another transformers, and then gets the stock class."""
    subclass = _subclass(mixin, stock)
    try:
        subclass.adapt()
    except UnrecognisedError:
        return object.__new__(stock)
    return object.__new__(subclass)


def _change_class(module: nn.Module, new: type[nn.Module]) -> None:
    attributes = vars(module)
    for name in _FORWARD_ATTRIBUTES:
        if _is_class_forward(attributes.get(name), module):
            attributes[name] = MethodType(new.forward, module)
    module.__class__ = new


def _is_class_forward(forward: Callable[..., Any] | None, module: nn.Module) -> bool:
    return forward == MethodType(type(module).forward, module)
