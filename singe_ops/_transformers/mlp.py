"""The gated MLP, with its activation and product in one kernel."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh, SiLUActivation

from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.projection import GATES, Gate, project
from singe_ops._transformers.replacement import Replacement, is_unobserved

_SILU = Function(nn.functional, "silu")
_ACTIVATIONS: dict[type, tuple[Guard, Gate]] = {
    nn.SiLU: (Guard(Function(nn.SiLU, "forward"), _SILU), "silu"),
    SiLUActivation: (Guard(Function(SiLUActivation, "forward", ("silu",)), _SILU), "silu"),
    GELUTanh: (Guard(Function(GELUTanh, "forward", ("gelu",))), "gelu_tanh"),
    GELUActivation: (Guard(Function(GELUActivation, "forward", ("gelu",))), "gelu"),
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
        for guard, _ in _ACTIVATIONS.values():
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
        return children["down_proj"](GATES[gate](children["gate_proj"](x), children["up_proj"](x)))

    def decoding_obstacle(self) -> str | None:
        if _gate_for(self.act_fn) is None:
            return "no kernel matches its activation"
        return super().decoding_obstacle()

    def decode_step(self, x: Tensor, norm: Any, residual: Tensor | None = None) -> Tensor:
        """`residual + self(norm(x))`, for `x` of `[B, hidden]`."""
        children = self._modules
        gate = _gate_for(self.act_fn)
        (gated,) = project(x, children["gate_proj"], children["up_proj"], norm=norm, gate=gate)
        return project(gated, children["down_proj"], residual=residual)[0]


def _gate_for(activation: Any) -> Gate | None:
    kind = type(activation)
    if kind not in _ACTIVATIONS:
        return None
    # Each instance of a GELU holds the function that it calls.
    if kind is GELUActivation and activation.act is not torch._C._nn.gelu:
        return None
    if kind is GELUTanh and not _is_tanh_gelu(activation.act):
        return None
    guard, gate = _ACTIVATIONS[kind]
    return gate if guard.holds() else None


def _is_tanh_gelu(function: object) -> bool:
    return (
        isinstance(function, functools.partial)
        and function.func is torch._C._nn.gelu
        and function.keywords.get("approximate") == "tanh"
    )
