"""torch's own `RMSNorm` and `LayerNorm`, for inputs that are large enough to gain."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from singe_ops._ops.rows import layer_norm
from singe_ops._transformers.autocast import ignoring_autocast
from singe_ops._transformers.guard import Function
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.norm import rms_norm
from singe_ops._transformers.replacement import Replacement

DEVICE_TYPES = ("cuda",)
# torch's norms are one kernel too, so a smaller input waits on the host either way.
MIN_ELEMENTS = 1 << 23

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_EPS = torch.finfo(torch.float32).eps
_layer_norm = ignoring_autocast(layer_norm)


class TorchNorm(Replacement):
    summary = "one kernel at memory speed, for large inputs"
    # The function that each calls.
    variants: ClassVar[dict[str, str]] = {
        "torch's layer norm": "layer_norm",
        "torch's rms norm": "rms_norm",
    }

    normalized_shape: tuple[int, ...]
    eps: Any
    weight: Tensor | None
    bias: Tensor | None

    @classmethod
    def helpers(cls, variant: str) -> list[Function]:
        return [Function(functional, variant)]

    @classmethod
    def check(cls, module: Any) -> None:
        if len(module.normalized_shape) != 1:
            raise UnrecognisedError("it normalises over several dims")

    def fused_forward(self, x: Tensor) -> Any:
        if torch.compiler.is_compiling() or not _is_large(x):
            return self.stock.forward(self, x)
        is_rms = self.variant == "rms_norm"
        weight, bias = self.weight, None if is_rms else self.bias
        if not _is_plain_call(x, tuple(self.normalized_shape), weight, bias):
            return self.stock.forward(self, x)
        if is_rms:
            return rms_norm(x, weight, _EPS if self.eps is None else self.eps)
        return _layer_norm(x, weight, bias, self.eps)


def _is_large(x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.device.type in DEVICE_TYPES and not x.is_nested
    return is_plain and x.numel() >= MIN_ELEMENTS


def _is_plain_call(x: Tensor, shape: tuple[int, ...], *parameters: Tensor | None) -> bool:
    """Whether torch would neither refuse it, nor cast anything, nor change the memory order."""
    if x.dtype not in _DTYPES or x.shape[-1:] != shape or not x.is_contiguous():
        return False
    if x.dtype != torch.float32 and torch.is_autocast_enabled(x.device.type):
        return False
    return all(
        type(each) in (Tensor, torch.nn.Parameter) and (each.dtype, each.shape) == (x.dtype, shape)
        for each in parameters
        if each is not None
    )
