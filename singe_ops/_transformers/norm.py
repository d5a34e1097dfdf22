"""RMS norms, alone and fused with the residual add before them."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from singe_ops._fuse import fuse
from singe_ops._ops import attention, matvec
from singe_ops._transformers.autocast import ignoring_autocast
from singe_ops._transformers.guard import Function
from singe_ops._transformers.known_code import UnrecognisedError, require
from singe_ops._transformers.replacement import Replacement

rms_norm = ignoring_autocast(attention.rms_norm)
add_rms_norm = ignoring_autocast(attention.add_rms_norm)


class _Variant(NamedTuple):
    has_helper: bool = False
    """It calls `_norm`."""
    promotes: bool = False
    """The result is promoted with the weight. Otherwise it has the dtype of the input."""
    offset: float = 0.0
    weighted: Literal["always", "never", "with_scale"] = "always"
    eps_name: str = "variance_epsilon"


# By the role of `_norm`.
_EPS_NAMES = {"unscaled norm": "eps", "unscaled norm with variance_epsilon": "variance_epsilon"}


class Norm(Replacement):
    summary = "rms_norm"
    variants: ClassVar[dict[str, _Variant]] = {
        "norm": _Variant(promotes=True),
        "olmo norm": _Variant(),
        "gemma norm": _Variant(has_helper=True, offset=1.0),
        "gemma4 norm": _Variant(has_helper=True, weighted="with_scale"),
        "llama4 norm": _Variant(has_helper=True, promotes=True),
        "moshi norm": _Variant(has_helper=True),
        "weightless norm": _Variant(has_helper=True, weighted="never"),
    }
    variant: ClassVar[_Variant]

    @classmethod
    def helpers(cls, variant: _Variant) -> list[Function]:
        return [Function(cls.stock, "_norm", tuple(_EPS_NAMES))] if variant.has_helper else []

    @classmethod
    def read_variant(cls) -> _Variant:
        variant: _Variant = super().read_variant()
        if not variant.has_helper:
            return variant
        return variant._replace(eps_name=_EPS_NAMES[require(cls.stock._norm, *_EPS_NAMES)])

    @classmethod
    def check(cls, module: Any) -> None:
        if cls.variant.has_helper and _has_own_norm(module, cls.stock):
            raise UnrecognisedError("something else has replaced the _norm of this instance")
        weight, _, _ = _arguments(module, cls.variant)
        if weight is not None and (weight.dim() != 1 or len(weight) == 1):
            raise UnrecognisedError("its weight is not one vector along the last dim")

    def matches_stock(self) -> bool:
        is_overridden = self.variant.has_helper and _has_own_norm(self, self.stock)
        return self._guard.holds() and not is_overridden

    def fused_forward(self, x: Tensor) -> Tensor:
        weight, eps, offset = _arguments(self, self.variant)
        if self.variant.promotes and weight.dtype != x.dtype:
            x = x.to(torch.promote_types(x.dtype, weight.dtype))
        return rms_norm(x, weight, eps, offset)

    def can_add(self, x: Tensor, residual: Tensor) -> bool:
        """Whether `norm_and_sum` takes these."""
        weight, _, _ = _arguments(self, self.variant)
        promotes = self.variant.promotes and weight.dtype != x.dtype
        return x.dtype == residual.dtype and x.shape == residual.shape and not promotes

    def norm_and_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The backward pass does not read the sum, so that may be overwritten."""
        return add_rms_norm(x, residual, *_arguments(self, self.variant))

    def narrowed(self, dtype: torch.dtype, x: Tensor, branch: Tensor | None = None) -> Any:
        """The norm of a float32 `x + branch` in `dtype`, and that sum if there is a `branch`."""
        return _narrowed_norm(x, branch, *_arguments(self, self.variant), dtype)

    def as_prologue(self) -> matvec.Norm:
        return matvec.Norm(*_arguments(self, self.variant))


GemmaNorm = Norm  # Pickles of earlier releases name it.


@fuse
def _narrowed_norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if branch is None else x + branch
    normed = attention.rms_norm(total, weight, eps, offset).to(dtype)
    return normed if branch is None else (normed, total)


def _arguments(norm: Any, variant: _Variant) -> tuple[Any, float, float]:
    """Those of `rms_norm`. The weight may be None."""
    weighted = variant.weighted
    has_weight = weighted == "always" or (weighted == "with_scale" and norm.with_scale)
    return norm.weight if has_weight else None, getattr(norm, variant.eps_name), variant.offset


def _has_own_norm(module: Any, stock: Any) -> bool:
    return "_norm" in module.__dict__ or type(module)._norm is not stock._norm
