"""How a module is patched: it becomes an instance of a subclass with another `forward`.

Its parameters, buffers, hooks and config stay as they are, and so does the class it came from.
That `forward` runs the stock one for any call that the fused code would not answer alike.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, ClassVar, TypeAlias

from torch import nn
from torch.nn.modules import module as global_hooks

from singe_ops._transformers.binder import ArgumentBinder
from singe_ops._transformers.guard import Function, Guard, role_of_class
from singe_ops._transformers.known_code import UnrecognisedError

# Where an instance may hold a `forward` of its own. accelerate wraps the first, and keeps the
# original in the second.
_FORWARD_ATTRIBUTES = ("forward", "_old_forward")


Kinds: TypeAlias = Mapping[str, type | tuple[type, ...]]


class Patched(nn.Module):
    """A mixin that goes before a class whose `forward` is known."""

    stock: ClassVar[Any]
    """The class that it was mixed with."""
    variants: ClassVar[Mapping[str, Any]]
    """For each role that the stock `forward` may play, a record of how it differs from the rest."""
    variant: ClassVar[Any]
    """The record for `stock`."""

    _guard: ClassVar[Guard]
    _modules: dict[str, Any]

    @classmethod
    def mixed_with(cls, stock: type) -> type["Patched"]:
        """It keeps the name and module, by which transformers and accelerate know a class."""
        return type(stock.__name__, (cls, stock), {"stock": stock, "__module__": stock.__module__})

    @classmethod
    def read_variant(cls) -> Any:
        return cls.variants[role_of_class(cls.stock, *cls.variants)]

    @classmethod
    def helpers(cls, variant: Any) -> list[Function]:
        """The functions besides `forward` that stock code would call, and the mixin does not."""
        return []

    @classmethod
    def called_children(cls) -> list[str]:
        """The attributes that must be submodules."""
        return []

    @classmethod
    def adapt(cls) -> None:
        """Checks the code of `stock`, and takes from it what the mixin needs.

        Raises `UnrecognisedError`, and changes nothing, unless that code is known.
        """
        variant = cls.read_variant()
        guard = Guard(Function(cls.stock, "forward"), *cls.helpers(variant))
        if objection := guard.check():
            raise UnrecognisedError(objection)
        cls.variant, cls._guard = variant, guard

    @classmethod
    def check(cls, module: Any) -> None:
        """Raises `UnrecognisedError` if this one instance cannot be patched."""

    def matches_stock(self) -> bool:
        """Whether nobody has replaced a function that the mixin stands in for."""
        return self._guard.holds()

    def has_patched_forward(self) -> bool:
        """False once something has assigned to `type(self).forward`."""
        return type(self).forward is self.stock.forward

    def decoded_children(self) -> Kinds:
        """The submodules that a decoding step uses without a call, and the mixins they need."""
        return {}

    def decoding_obstacle(self) -> str | None:
        """Why its part of a decoding step would not compute what a call does, if so."""
        if not (self.matches_stock() and self.has_patched_forward()):
            return "something else has replaced a function that it calls"
        for name, kind in self.decoded_children().items():
            if not isinstance(self._modules[name], kind):
                return f"its {name} is not patched, or of a kind that a step does not know"
        return None

    def release(self) -> None:
        """Frees what it keeps between calls."""

    def __prepare_scriptable__(self) -> Any:
        """TorchScript compiles a module's source, so it gets the stock class back."""
        restore(self)
        return getattr(self, "__prepare_scriptable__", lambda: self)()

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
    _binder: ClassVar[ArgumentBinder]

    @classmethod
    def mixed_with(cls, stock: type) -> type["Replacement"]:
        namespace = {"stock": stock, "forward": _guarded(stock), "__module__": cls.__module__}
        subclass: type[Replacement] = type(stock.__name__, (cls, stock), namespace)
        subclass._forward = subclass.forward  # transformers may have wrapped it, to checkpoint it.
        return subclass

    @classmethod
    def argument_order(cls) -> Sequence[int] | None:
        """See `ArgumentBinder`."""
        return None

    @classmethod
    def adapt(cls) -> None:
        super().adapt()
        cls._binder = ArgumentBinder(cls.stock.forward, cls.fused_forward, cls.argument_order())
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

    def has_patched_forward(self) -> bool:
        return type(self).forward is type(self)._forward

    def may_be_fused_away(self) -> bool:
        """Whether the module around it may compute its result without calling it."""
        return self.matches_stock() and self.has_patched_forward() and has_no_hooks(self)


def replace(module: nn.Module, mixin: type[Patched]) -> None:
    """Makes `module` run `mixin`, or raises `UnrecognisedError` and leaves it as it was."""
    require_class_forward(module)
    role_of_class(type(module), *mixin.variants)
    if _is_made_at_run_time(type(module)):
        raise UnrecognisedError("another library has changed its class")
    for name in _names_of(mixin.__mro__):
        if hasattr(module, name):
            raise UnrecognisedError(f"the patch would hide its attribute {name}")
    subclass = _subclass(mixin, type(module))
    subclass.adapt()
    for name in subclass.called_children():
        if module._modules.get(name) is None:
            raise UnrecognisedError(f"its {name} is not a submodule")
    subclass.check(module)
    change_class(module, subclass)


def require_class_forward(module: nn.Module) -> None:
    """Raises `UnrecognisedError` unless a call of `module` reaches the `forward` of its class."""
    own_forward = vars(module).get("_old_forward", vars(module).get("forward"))
    if own_forward is not None and not _is_class_forward(own_forward, module):
        raise UnrecognisedError("something else has replaced the forward of this instance")


def restore(module: Patched) -> None:
    module.release()
    change_class(module, module.stock)


def has_no_hooks(module: nn.Module) -> bool:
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


_subclasses: dict[tuple[type, type], type[Patched]] = {}


def _subclass(mixin: type[Patched], stock: type) -> type[Patched]:
    if (mixin, stock) not in _subclasses:
        _subclasses[mixin, stock] = mixin.mixed_with(stock)
    return _subclasses[mixin, stock]


def _is_made_at_run_time(cls: type) -> bool:
    """As by `fully_shard` or a parametrization, which count on finding their class unchanged."""
    is_nested = "." in cls.__qualname__
    return not is_nested and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls


@functools.cache
def _names_of(mro: tuple[type, ...]) -> list[str]:
    """The attributes that a mixin adds to a class."""
    names = set()
    for cls in mro[: mro.index(nn.Module)]:
        annotations = inspect.get_annotations(cls)
        names |= {name for name, kind in annotations.items() if "ClassVar" in str(kind)}
        names |= {name for name in vars(cls) if not name.startswith("__")}
    return sorted(names - {"_apply", "_sample"})  # These call what they override.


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
