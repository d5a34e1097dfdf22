"""The names by which the tables of rules, views and composites know torch's functions."""

import inspect
from typing import Any

import torch

from singe_ops._fuse.composites import COMPOSITES
from singe_ops._fuse.errors import is_library
from singe_ops._fuse.views import VIEWS

# Where torch has a method such as `add_` for an operator such as `+=`, it passes that instead.
AUGMENTED = {f"__i{name}__": f"__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}


def name_of(func: Any) -> str:
    """The name that every spelling of a function shares."""
    name: str = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):  # a property
        return str(func.__self__.__name__) + "=" * (name == "__set__")
    # Another library's function may have the name of one of torch's, and compute anything.
    op = getattr(func, "overloadpacket", func)
    if isinstance(op, torch._ops.OpOverloadPacket):
        if not op._qualified_op_name.startswith(("aten::", "singe::")):
            return op._qualified_op_name
        # So may an op of singe's: a `permute` that copies, or a norm with other parameters.
        if op._qualified_op_name.startswith("singe::") and op.__name__ in (*VIEWS, *COMPOSITES):
            return op._qualified_op_name
    elif inspect.isfunction(func) and not is_library(func.__globals__):
        return f"{func.__module__}.{name}"
    return name.partition(".")[0].removeprefix("special_")


def rule_name_of(name: str) -> str:
    """It differs from `name` if the function is in place."""
    return AUGMENTED.get(name, name if name.endswith("__") else name.removesuffix("_"))
