"""When a linear layer may be computed from its weight, without being called."""

from typing import Any

from torch import Tensor, nn

from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.replacement import is_unobserved

LINEAR_CODE = Guard(Function(nn.Linear, "forward"), Function(nn.functional, "linear"))
"""No layer is plain until this has been checked."""


def is_plain_linear(module: Any) -> bool:
    """Not if it has an adapter or a hook, or a weight that is quantised, sharded or offloaded."""
    return (
        type(module) is nn.Linear
        and type(module.weight) in (nn.Parameter, Tensor)
        and is_unobserved(module)
        and LINEAR_CODE.holds()
    )
