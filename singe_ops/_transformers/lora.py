"""A linear layer with one of peft's LoRA adapters, in three matmuls and nothing between them.

peft casts the input to the adapter's dtype, autocast casts it back, and the adapter's result is
scaled and added in two more passes. Here the last matmul scales and adds.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from singe_ops._transformers.autocast import autocast_dtype
from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.linear import as_rows, is_plain_linear
from singe_ops._transformers.replacement import has_no_hooks
from singe_ops._transforms import is_transformed


def call_projection(projection: Any, x: Tensor) -> Any:
    """`projection(x)`, for any module."""
    kind: type = type(projection)
    if kind is nn.Linear or is_transformed() or type(x) is not Tensor:
        return projection(x)
    if kind.__module__ != "peft.tuners.lora.layer" or not _guard_of(kind).holds():
        return projection(x)
    name = _plain_adapter(projection)
    if name is None:
        return projection(x)
    base, scaling = projection.base_layer, projection.scaling[name]
    down, up = projection.lora_A[name].weight, projection.lora_B[name].weight
    # Without autocast, an adapter that is wider than its input computes in its own dtype.
    if down.dtype != x.dtype and not (down.dtype == torch.float32 and autocast_dtype(x)):
        return projection(x)

    rows = as_rows(x)
    result = nn.functional.linear(rows, base.weight, base.bias)
    # Selective checkpointing, which is such a mode, may keep the result of a matmul.
    add = result.addmm if torch._C._len_torch_dispatch_stack() else result.addmm_
    result = add(nn.functional.linear(rows, down), up.to(result.dtype).t(), alpha=scaling)
    return result.view(*x.shape[:-1], result.shape[1])


@functools.cache
def _guard_of(kind: type) -> Guard:
    """It is made at the first call, since adapters may be added after the patch."""
    guard = Guard(
        Function(kind, "forward", ("lora",)),
        Function(kind, "_check_forward_args", ("lora's check",)),
        Function(kind, "_cast_input_dtype", ("lora's cast",)),
        Function(nn.Identity, "forward"),
    )
    guard.check()
    return guard


def _plain_adapter(layer: Any) -> str | None:
    """The name of the adapter, if a call computes just `base(x) + B(A(x)) * scaling`."""
    names = layer.active_adapters
    if len(names) != 1 or layer.disable_adapters or layer.merged or not has_no_hooks(layer):
        return None
    name: str = names[0]
    if name not in layer.lora_A or name in layer.lora_variant:
        return None
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    is_plain = (
        all(map(is_plain_linear, (layer.base_layer, down, up)))
        and down.bias is None
        and up.bias is None
        and down.weight.dtype == up.weight.dtype
        and type(dropout) is nn.Identity
        and has_no_hooks(dropout)
        and type(layer.scaling[name]) in (int, float)
    )
    return name if is_plain else None
