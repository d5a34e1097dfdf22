"""The ops of singe whose parameters differ from those of torch's functions of their names."""

import torch
from torch import Tensor

from singe_ops._fuse.composites import norms
from singe_ops._fuse.composites.table import composite


@composite(name="singe::rms_norm", promoted=1)
def rms_norm(
    input: Tensor, weight: Tensor | None, eps: float = 1e-6, weight_offset: float = 0.0
) -> Tensor:
    scale = None if weight is None else weight + weight_offset
    return norms.rms_norm(input, input.shape[-1:], scale, eps)


@composite(name="singe::layer_norm", promoted=1)
def layer_norm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return norms.layer_norm(input, input.shape[-1:], weight, bias, eps)


@composite(name="singe::softmax")
def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return norms.softmax(input, dim)


@composite(name="singe::log_softmax")
def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return norms.log_softmax(input, dim)
