"""The stand-in for a number while a function is traced."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from singe_ops._fuse.arguments import number_type, plain_number
from singe_ops._fuse.host import Host, unary


class Number:
    """A slot of the host program. Arithmetic on it adds steps there.

    Where Python needs the value itself, for a branch or a loop, the trace comes to assume it.
    """

    def __new__(cls, host: Host, slot: int) -> "Number":
        return object.__new__(_Integer if type(host.values[slot]) is int else _Scalar)

    def __init__(self, host: Host, slot: int) -> None:
        self.host = host
        self.slot = slot

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(lr, float)` answers as it does without tracing."""
        return type(self.host.values[self.slot])

    def map(self, function: Callable[[Any], Any]) -> "Number":
        return Number(self.host, self.host.apply(unary, self.slot, function))

    def pin(self) -> Any:
        return self.host.pin(self.slot)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self.pin(), name)

    def __bool__(self) -> bool:
        return bool(self.map(bool).pin())

    def __int__(self) -> int:
        return int(self.map(int).pin())

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __round__(self, ndigits: int | None = None) -> "Number":
        return Number(self.host, self.host.apply(round, self.slot, ndigits))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return combine(operator.floordiv, self, other), combine(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return combine(operator.floordiv, other, self), combine(operator.mod, other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """For `np.sqrt(x.shape[-1])`, which is then a step like `math.sqrt`."""
        is_plain = method == "__call__" and not options and ufunc.nout == 1 and ufunc.nin <= 2
        if not (is_plain and all(map(number_type, operands))):
            return getattr(ufunc, method)(*pinned(operands), **options)

        def step(*numbers: Any) -> Any:
            return ufunc(*numbers).item()

        return self.map(step) if ufunc.nin == 1 else combine(step, *operands)

    def __hash__(self) -> int:
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.pin())

    def __format__(self, spec: str) -> str:
        return format(self.pin(), spec)


# Each makes torch's argument parser accept a Number, and the tracer's mode then takes the call.
class _Scalar(Number):
    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> Any:
        return NotImplemented


class _Integer(Number, torch.SymInt):  # type: ignore[misc]
    """The parser would take a `_Scalar` for the whole list of sizes in `x.expand(n, -1)`."""


def pinned(value: Any) -> Any:
    """`value`, or a list of values, with each Number replaced by what it stands for."""
    if isinstance(value, (tuple, list)):
        return [pinned(item) for item in value]
    return value.pin() if isinstance(value, Number) else value


def combine(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """`function(a, b)` on the host, where at least one of them is a Number."""
    if not number_type(a) or not number_type(b):
        return NotImplemented
    host = (a if isinstance(a, Number) else b).host
    slots = [x.slot if isinstance(x, Number) else host.constant(plain_number(x)) for x in (a, b)]
    if function is operator.pow and isinstance(a, int) and isinstance(b, int):
        bool(b < 0)  # decides whether the power is an int or a float
    return Number(host, host.compute(function, *slots))


def _define_operators() -> None:
    def define(name: str, method: object) -> None:
        setattr(Number, f"__{name}__", method)

    arithmetic = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    bitwise = ("and", "or", "xor", "lshift", "rshift")
    for name in (*arithmetic, *bitwise, "eq", "ne", "lt", "le", "gt", "ge"):
        function = getattr(operator, f"__{name}__")
        define(name, lambda self, other, function=function: combine(function, self, other))
        if name in arithmetic + bitwise:
            define(f"r{name}", lambda self, other, f=function: combine(f, other, self))
    for module, names in ((operator, "neg pos abs invert"), (math, "floor ceil trunc")):
        for name in names.split():
            define(name, functools.partialmethod(Number.map, getattr(module, name)))


_define_operators()
