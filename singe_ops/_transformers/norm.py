"""RMS norms, alone and fused with the residual add before them."""

from typing import Any

import torch
from torch import Tensor, nn

from singe_ops._ops import attention, matvec
from singe_ops._transformers.autocast import ignoring_autocast
from singe_ops._transformers.guard import Function
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.replacement import Replacement

rms_norm = ignoring_autocast(attention.rms_norm)
add_rms_norm = ignoring_autocast(attention.add_rms_norm)


class Norm(Replacement):
    summary = "rms_norm"

    weight: Tensor
    variance_epsilon: float

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        return [Function(cls.stock, "forward", ("norm",))]

    def fused_forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != hidden_states.dtype:  # The stock result is promoted with the weight.
            hidden_states = hidden_states.to(torch.promote_types(hidden_states.dtype, weight.dtype))
        return rms_norm(hidden_states, weight, self.variance_epsilon)

    def norm_and_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.weight
        if weight.dtype == x.dtype:
            return add_rms_norm(x, residual, weight, self.variance_epsilon)
        total = residual + x
        return self.fused_forward(total), total

    def as_prologue(self) -> matvec.Norm:
        return matvec.Norm(self.weight, self.variance_epsilon)


class GemmaNorm(Replacement):
    """Its weight is stored less one, and its result always has the dtype of its input."""

    summary = "rms_norm"

    weight: Tensor
    eps: float

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        return [
            Function(cls.stock, "forward", ("gemma norm",)),
            Function(cls.stock, "_norm", ("gemma unscaled norm",)),
        ]

    @classmethod
    def check(cls, module: Any) -> None:
        if _has_own_norm(module, cls.stock):
            raise UnrecognisedError("something else has replaced the _norm of this instance")

    def matches_stock(self) -> bool:
        return self._guard.holds() and not _has_own_norm(self, self.stock)

    def fused_forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, 1.0)

    def norm_and_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return add_rms_norm(x, residual, self.weight, self.eps, 1.0)

    def as_prologue(self) -> matvec.Norm:
        return matvec.Norm(self.weight, self.eps, 1.0)


def add_and_norm(norm: nn.Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """`norm(residual + x)` and the sum, in one pass unless something else needs the call."""
    is_alike = x.dtype == residual.dtype and x.shape == residual.shape
    if is_alike and isinstance(norm, (Norm, GemmaNorm)) and norm.may_be_fused_away():
        return norm.norm_and_sum(x, residual)
    total = residual + x
    return norm(total), total


def _has_own_norm(module: Any, stock: Any) -> bool:
    return "_norm" in module.__dict__ or type(module)._norm is not stock._norm
