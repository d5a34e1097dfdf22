"""When a linear layer may be computed from its weight, without being called."""

from typing import Any

import torch
from torch import Tensor, nn

from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.replacement import has_no_hooks
from singe_ops._transforms import is_transformed

LINEAR_CODE = Guard(Function(nn.Linear, "forward"), Function(nn.functional, "linear"))
"""No layer is plain until this has been checked."""


def as_rows(x: Tensor) -> Tensor:
    """The matrix that a linear layer takes `x` for, which may be a single vector or empty."""
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def is_plain_linear(module: Any) -> bool:
    """Not if it has an adapter or a hook, or a weight that is quantised, sharded or offloaded."""
    return (
        type(module) is nn.Linear
        and type(module.weight) in (nn.Parameter, Tensor)
        and has_no_hooks(module)
        and LINEAR_CODE.holds()
    )


def is_plainly_trained(projection: Any, x: Tensor) -> bool:
    """Whether an autograd function can stand in for `projection(x)`, and gains by that."""
    if is_transformed() or not torch.is_grad_enabled() or type(x) is not Tensor:
        return False
    if not is_plain_linear(projection) or projection.bias is not None:
        return False
    # Checkpointing saves nothing anyway, and stops recomputing before a plain last matmul.
    return (
        projection.weight.requires_grad
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )
