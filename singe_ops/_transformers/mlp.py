"""The gated MLP, with its activation and product in one kernel."""

import functools
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh, SiLUActivation

from singe_ops._ops.matvec import Gate
from singe_ops._transformers.down_projection import gate_and_project
from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.linear import LINEAR_CODE, is_plainly_trained
from singe_ops._transformers.lora import call_projection
from singe_ops._transformers.projection import gated, project
from singe_ops._transformers.replacement import Replacement, has_no_hooks
from singe_ops._transformers.shared_input import project_each

_SILU = Function(nn.functional, "silu")
_ACTIVATIONS: dict[type, tuple[Guard, Gate]] = {
    nn.SiLU: (Guard(Function(nn.SiLU, "forward"), _SILU), "silu"),
    SiLUActivation: (Guard(Function(SiLUActivation, "forward", ("silu",)), _SILU), "silu"),
    GELUTanh: (Guard(Function(GELUTanh, "forward", ("gelu",))), "gelu_tanh"),
    GELUActivation: (Guard(Function(GELUActivation, "forward", ("gelu",))), "gelu"),
}


class _Variant(NamedTuple):
    """The names of its submodules."""

    inputs: tuple[str, ...]
    """The projections to the gate and to what it multiplies, or one that gives both."""
    activation: str
    output: str


class GatedMLP(Replacement):
    summary = "swiglu or geglu"
    variants: ClassVar[dict[str, _Variant]] = {
        "mlp": _Variant(("gate_proj", "up_proj"), "act_fn", "down_proj"),
        "phi3 mlp": _Variant(("gate_up_proj",), "activation_fn", "down_proj"),
        "granite shared mlp": _Variant(("input_linear",), "activation", "output_linear"),
    }
    variant: ClassVar[_Variant]

    @classmethod
    def called_children(cls) -> list[str]:
        return [*cls.variant.inputs, cls.variant.output]

    @classmethod
    def check(cls, module: Any) -> None:
        check_activation(getattr(module, cls.variant.activation))

    @classmethod
    def adapt(cls) -> None:
        super().adapt()
        read_activations()
        LINEAR_CODE.check()

    def fused_forward(self, x: Tensor) -> Any:
        return self.add_onto(None, x)

    def add_onto(self, residual: Tensor | None, x: Tensor) -> Any:
        """`residual + self(x)`, which may overwrite `residual`."""
        children, variant = self._modules, self.variant
        activation = getattr(self, variant.activation)
        gate = gate_for(activation)
        if gate is None or not has_no_hooks(activation):
            result = self.stock.forward(self, x)
        else:
            projected = project_each([children[name] for name in variant.inputs], x)
            if is_plainly_trained(children[variant.output], projected[0]):
                return gate_and_project(gate, projected, children[variant.output], residual)
            result = call_projection(children[variant.output], gated(gate, projected))
        return result if residual is None else residual + result

    def decoding_obstacle(self) -> str | None:
        if gate_for(getattr(self, self.variant.activation)) is None:
            return "no kernel matches its activation"
        return super().decoding_obstacle()

    def decode_step(self, x: Tensor, norm: Any, residual: Tensor | None = None) -> Tensor:
        """`residual + self(norm(x))`, for `x` of `[B, hidden]`."""
        children, variant = self._modules, self.variant
        gate = gate_for(getattr(self, variant.activation))
        (hidden,) = project(x, *(children[name] for name in variant.inputs), norm=norm, gate=gate)
        return project(hidden, children[variant.output], residual=residual)[0]


def read_activations() -> None:
    """`gate_for` knows only those whose code was in place at the last call of this."""
    for guard, _ in _ACTIVATIONS.values():
        guard.check()


def check_activation(activation: Any) -> None:
    if gate_for(activation) is None:
        raise UnrecognisedError(f"no kernel matches its activation, {type(activation).__name__}")


def gate_for(activation: Any) -> Gate | None:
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
