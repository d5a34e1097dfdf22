"""Tells the kinds of captured values apart, by how a trace can check them."""

import enum
import inspect
import logging
import types
from typing import Any

import torch

from singe_ops._fuse.arguments import OPTIONS, number_type
from singe_ops._fuse.errors import is_library

_PURE_MODULES = (
    "builtins",
    "functools",
    "itertools",
    "math",
    "operator",
    "_operator",
    "_collections",
    "warnings",  # like `print` and loggers, it runs only while tracing
    "_warnings",
)
_PURE_PACKAGES = ("torch", "singe_ops")
_VALUES = (
    *OPTIONS,
    bytes,
    range,
    slice,
    types.EllipsisType,
    torch.finfo,
    torch.iinfo,
    torch.memory_format,
)
_FIXED = (
    enum.Enum,
    enum.EnumMeta,
    logging.Logger,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)


def is_plain(value: object) -> bool:
    return bool(number_type(value)) or isinstance(value, _VALUES)


def is_pure_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and _is_pure(value.__name__)


def _is_pure(module: str) -> bool:
    return module in _PURE_MODULES or module.partition(".")[0] in _PURE_PACKAGES


def is_fixed(value: Any) -> bool:
    """Whether `value` is compiled code, or a constant, that depends on nothing that can change."""
    if (
        isinstance(value, _FIXED)
        or inspect.isdatadescriptor(value)
        or type(value).__name__ in ("ufunc", "_ArrayFunctionDispatcher")
    ):
        return True
    module = getattr(value, "__module__", None) or ""
    return (inspect.isbuiltin(value) or inspect.isclass(value)) and (
        module == "numpy" or _is_pure(module)
    )


def hides_state(value: object) -> bool:
    return inspect.isroutine(value) or not (
        hasattr(value, "__dict__") or hasattr(value, "__slots__")
    )


def is_torch_function(value: Any) -> bool:
    """Not a method, which is about its object."""
    if inspect.isfunction(value):
        return is_library(value.__globals__) and "." not in value.__qualname__
    return inspect.isbuiltin(value) and str(value.__module__).partition(".")[0] == "torch"


def is_transform(value: object) -> bool:
    """Whether it is one of torch.func, such as `vmap`, or what one of them returns."""
    return (
        inspect.isfunction(value)
        and is_library(value.__globals__)
        and (value.__globals__["__name__"].startswith("torch._functorch."))
    )
