"""The end of a gated MLP in training: the gate, the down projection and the residual add.

Autograd would save the gate's result for the weight's gradient, which is a sixth of what a layer
saves. Here the kernel that differentiates the gate computes it again. The add is the matmul's own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from singe_ops._fuse import fuse
from singe_ops._ops.matvec import Gate
from singe_ops._transformers.autocast import autocast_dtype
from singe_ops._transformers.linear import as_rows
from singe_ops._transformers.projection import gated


def gate_and_project(
    activation: Gate, projected: Sequence[Tensor], projection: Any, residual: Tensor | None
) -> Tensor:
    """`residual + projection(gated(activation, projected))`, which may overwrite `residual`."""
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, -1)
    weight = projection.weight
    if dtype := autocast_dtype(gate):
        gate, up, weight = gate.to(dtype), up.to(dtype), weight.to(dtype)
    adds = residual is not None and residual.dtype == gate.dtype and residual.is_contiguous()
    result: Tensor = _GateAndProject.apply(residual if adds else None, gate, up, weight, activation)
    return result if adds or residual is None else residual + result


class _GateAndProject(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor | None,
        gate: Tensor,
        up: Tensor,
        weight: Tensor,
        activation: Gate,
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        hidden = gated(activation, (gate, up))
        if residual is None:
            return nn.functional.linear(hidden, weight)
        ctx.mark_dirty(residual)
        as_rows(residual).addmm_(as_rows(hidden), weight.T)
        return residual

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        of_gate, of_up, hidden = _differentiate_gate(gradient @ weight, gate, up, ctx.activation)
        of_weight = as_rows(gradient).T @ as_rows(hidden)
        return gradient if ctx.needs_input_grad[0] else None, of_gate, of_up, of_weight, None


@fuse
def _differentiate_gate(
    gradient: Tensor, gate: Tensor, up: Tensor, activation: Gate
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate` and `up`, and the result. Each activation is `x * cdf(x)`."""
    x = gate.to(torch.promote_types(gate.dtype, torch.float32))
    if activation == "gelu":
        cdf = 0.5 + 0.5 * torch.erf(x / math.sqrt(2))
        density = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    else:
        linear, cubic = (1.0, 0.0) if activation == "silu" else _TANH_GELU
        cdf = torch.sigmoid(x * (linear + cubic * x * x) if cubic else x)
        density = cdf * (1 - cdf) * (linear + 3 * cubic * x * x if cubic else 1)
    results = gradient * (cdf + x * density) * up, gradient * (x * cdf), up * (x * cdf)
    return results[0].to(gate.dtype), results[1].to(gate.dtype), results[2].to(gate.dtype)


# The tanh form of GELU is x * sigmoid(a * x + b * x**3).
_TANH_GELU = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
