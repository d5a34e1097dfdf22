"""Makes a traced function's calls to `math` steps of the host program.

`math.sqrt` converts its argument to a float, which would tie the trace to that one value.
"""

import dis
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import torch

from singe_ops._fuse.arguments import number_type
from singe_ops._fuse.numbers import Number, combine


def _deferring(function: Callable[..., Any]) -> Callable[..., Any]:
    def deferred(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) > 2 or not any(isinstance(arg, Number) for arg in args):
            return function(*args, **kwargs)
        if not all(map(number_type, args)):
            return function(*args)
        return args[0].map(function) if len(args) == 1 else combine(function, *args)

    return deferred


def sqrt(x: Any) -> Any:
    """`math.sqrt`, except that a symbolic number stays symbolic."""
    return x**0.5 if isinstance(x, (torch.SymFloat, torch.SymInt)) else math.sqrt(x)


# By the id of what each stands in for. A step has one result, and `frexp` and `modf` have two.
_DEFERRED: dict[int, object] = {
    id(function): _deferring(sqrt if name == "sqrt" else function)
    for name, function in vars(math).items()
    if inspect.isbuiltin(function) and name not in ("frexp", "modf")
}
_DEFERRED[id(math)] = types.SimpleNamespace(
    **{name: _DEFERRED.get(id(value), value) for name, value in vars(math).items()}
)


def with_deferred_math(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` whose globals have stand-ins for `math` and its functions."""
    if not isinstance(function, types.FunctionType):
        return function
    namespace = function.__globals__
    names = [name for name in function.__code__.co_names if id(namespace.get(name)) in _DEFERRED]
    # A copy would assign to its own globals.
    if not names or any(i.opname == "STORE_GLOBAL" for i in dis.get_instructions(function)):
        return function
    namespace = namespace | {name: _DEFERRED[id(namespace[name])] for name in names}
    copy = types.FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
