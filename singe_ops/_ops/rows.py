"""torch's own functions that reduce each row and then use the result."""

import torch
from torch import Tensor

from singe_ops._ops.overloads import call, call_overload, ops

__all__ = ["layer_norm", "log_softmax", "softmax"]


def softmax(
    x: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """As `torch.softmax`. `x` is first cast to `dtype`, if given."""
    return call_overload(ops.softmax, "default", out, x, dim, dtype=dtype)


def log_softmax(
    x: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """As `torch.log_softmax`. `x` is first cast to `dtype`, if given."""
    return call_overload(ops.log_softmax, "default", out, x, dim, dtype=dtype)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """As `F.layer_norm` over the last dim. The result has the dtype of `x`."""
    return call(ops.layer_norm, out, x, weight, bias, eps)
