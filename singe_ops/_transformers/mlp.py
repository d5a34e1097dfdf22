"""The gated MLP, with its activation and product in one kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh, SiLUActivation

from singe_ops._ops.attention import geglu, swiglu
from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.replacement import Replacement, is_unobserved

Gate = Callable[[Tensor, Tensor], Tensor]

_SILU = Function(nn.functional, "silu")
_GATES: dict[type, tuple[Guard, Gate]] = {
    nn.SiLU: (Guard(Function(nn.SiLU, "forward"), _SILU), swiglu),
    SiLUActivation: (Guard(Function(SiLUActivation, "forward", ("silu",)), _SILU), swiglu),
    GELUTanh: (Guard(Function(GELUTanh, "forward", ("gelu",))), geglu),
    GELUActivation: (
        Guard(Function(GELUActivation, "forward", ("gelu",))),
        functools.partial(geglu, approximate="none"),
    ),
}


class GatedMLP(Replacement):
    summary = "swiglu or geglu"

    act_fn: nn.Module

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        return [Function(cls.stock, "forward", ("mlp",))]

    @classmethod
    def adapt(cls) -> None:
        super().adapt()
        for guard, _ in _GATES.values():
            guard.check()

    @classmethod
    def check(cls, module: Any) -> None:
        if _gate_for(module.act_fn) is None:
            name = type(module.act_fn).__name__
            raise UnrecognisedError(f"no kernel matches its activation, {name}")

    def fused_forward(self, x: Tensor) -> Any:
        children = self._modules
        activation = self.act_fn
        gate = _gate_for(activation)
        if gate is None or not is_unobserved(activation):
            return self.stock.forward(self, x)
        return children["down_proj"](gate(children["gate_proj"](x), children["up_proj"](x)))


def _gate_for(activation: Any) -> Gate | None:
    kind = type(activation)
    if kind not in _GATES:
        return None
    # Each instance of a GELU holds the function that it calls.
    if kind is GELUActivation and activation.act is not torch._C._nn.gelu:
        return None
    if kind is GELUTanh and not _is_tanh_gelu(activation.act):
        return None
    guard, gate = _GATES[kind]
    return gate if guard.holds() else None


def _is_tanh_gelu(function: object) -> bool:
    return (
        isinstance(function, functools.partial)
        and function.func is torch._C._nn.gelu
        and function.keywords.get("approximate") == "tanh"
    )
