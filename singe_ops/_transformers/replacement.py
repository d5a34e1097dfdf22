"""How a module is patched: it becomes an instance of a subclass with another `forward`.

Its parameters, buffers, hooks and config stay as they are, and so does the class it came from.
That `forward` runs the stock one for any call that the fused code would not answer alike.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar

from torch import nn
from torch.nn.modules import module as global_hooks

from singe_ops._transformers.binder import ArgumentBinder
from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.known_code import UnrecognisedError

# Where an instance may hold a `forward` of its own. accelerate wraps the first, and keeps the
# original in the second.
_FORWARD_ATTRIBUTES = ("forward", "_old_forward")


class Patched(nn.Module):
    """A mixin that goes before a transformers class."""

    stock: ClassVar[Any]
    """The class that it was mixed with."""
    decoded_children: ClassVar[tuple[str, ...]] = ()
    """The submodules that must be patched, because a decoding step uses them without a call."""

    _modules: dict[str, Any]

    @classmethod
    def mixed_with(cls, stock: type) -> type["Patched"]:
        """It keeps the name and module, by which transformers and accelerate know a class."""
        return type(stock.__name__, (cls, stock), {"stock": stock, "__module__": stock.__module__})

    @classmethod
    def adapt(cls) -> None:
        """Raises `UnrecognisedError` if no instance of `stock` can be patched."""

    @classmethod
    def check(cls, module: Any) -> None:
        """Raises `UnrecognisedError` if this one instance cannot be patched."""

    def decoding_obstacle(self) -> str | None:
        """Why its part of a decoding step would not compute what a call does, if so."""
        for name in self.decoded_children:
            if not isinstance(self.get_submodule(name), Replacement):
                return f"its {name} is not patched"
        return None

    def release(self) -> None:
        """Frees what it keeps between calls."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one has none of its own.
        return _new_instance, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


class Replacement(Patched):
    """A mixin that replaces the `forward` of its class."""

    summary: ClassVar[str]
    """What it runs, for the report."""

    fused_forward: Callable[..., Any]
    """Computes what the stock `forward` does. `ArgumentBinder` says how it gets its arguments."""

    _forward: ClassVar[Callable[..., Any]]
    _guard: ClassVar[Guard]
    _binder: ClassVar[ArgumentBinder]

    @classmethod
    def mixed_with(cls, stock: type) -> type["Replacement"]:
        namespace = {"stock": stock, "forward": _guarded(stock), "__module__": cls.__module__}
        subclass: type[Replacement] = type(stock.__name__, (cls, stock), namespace)
        subclass._forward = subclass.forward  # transformers may have wrapped it, to checkpoint it.
        subclass._guard = Guard(*subclass.stands_in_for())
        return subclass

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        """The functions that stock code would call, and `fused_forward` does not."""
        raise NotImplementedError

    @classmethod
    def adapt(cls) -> None:
        """Checks the code of `stock`, and takes from it what `forward` needs.

        Raises `UnrecognisedError` unless that code is what `fused_forward` was written to match.
        """
        if objection := cls._guard.check():
            raise UnrecognisedError(objection)
        cls._binder = ArgumentBinder(cls.stock.forward, cls.fused_forward)
        vars(cls._forward).clear()  # An earlier `forward` may have left a `__signature__`.
        functools.update_wrapper(cls._forward, cls.stock.forward)

    def caveat(self) -> str | None:
        """Which part of this module runs stock code at present, and why."""
        try:
            self.adapt()
            self.check(self)
        except UnrecognisedError as error:
            return str(error)
        return None

    def matches_stock(self) -> bool:
        """Whether nobody has replaced a function that `fused_forward` stands in for."""
        return self._guard.holds()

    def has_patched_forward(self) -> bool:
        """False once something has assigned to `type(self).forward`."""
        return type(self).forward is type(self)._forward

    def may_be_fused_away(self) -> bool:
        """Whether the module around it may compute its result without calling it."""
        return self.matches_stock() and self.has_patched_forward() and is_unobserved(self)

    def decoding_obstacle(self) -> str | None:
        if not (self.matches_stock() and self.has_patched_forward()):
            return "something else has replaced a function that it calls"
        return super().decoding_obstacle()


def replace(module: nn.Module, mixin: type[Patched]) -> None:
    """Makes `module` run `mixin`, or raises `UnrecognisedError` and leaves it as it was."""
    own_forward = vars(module).get("_old_forward", vars(module).get("forward"))
    if own_forward is not None and not _is_class_forward(own_forward, module):
        raise UnrecognisedError("something else has replaced the forward of this instance")
    subclass = _subclass(mixin, type(module))
    subclass.adapt()
    subclass.check(module)
    change_class(module, subclass)


def restore(module: Patched) -> None:
    module.release()
    change_class(module, module.stock)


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


_subclasses: dict[type, type[Patched]] = {}


def _subclass(mixin: type[Patched], stock: type) -> type[Patched]:
    if stock not in _subclasses:
        _subclasses[stock] = mixin.mixed_with(stock)
    return _subclasses[stock]


def _guarded(stock: Any) -> Callable[..., Any]:
    """A `forward` that chooses between the fused code and whatever `stock` has at the time."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may hold on to this function after `unpatch`.
        if isinstance(self, Replacement) and self.matches_stock():
            bound = self._binder.bind(args, kwargs)
            if bound is not None:
                return self.fused_forward(*bound[0], **bound[1])
        return stock.forward(self, *args, **kwargs)

    # Dynamo limits the recompilations of each code object, so the classes must not share one.
    forward.__code__ = forward.__code__.replace()
    return forward


def _new_instance(mixin: type[Patched], stock: type) -> object:
    """Whoever unpickles may have another transformers, and then gets the stock class."""
    subclass = _subclass(mixin, stock)
    try:
        subclass.adapt()
    except UnrecognisedError:
        return object.__new__(stock)
    return object.__new__(subclass)


def change_class(module: nn.Module, new: type[nn.Module]) -> None:
    attributes = vars(module)
    for name in _FORWARD_ATTRIBUTES:
        if _is_class_forward(attributes.get(name), module):
            attributes[name] = MethodType(new.forward, module)
    module.__class__ = new


def _is_class_forward(forward: Callable[..., Any] | None, module: nn.Module) -> bool:
    return forward == MethodType(type(module).forward, module)
