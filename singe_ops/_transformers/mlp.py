"""The gated MLP, with its activation and product in one kernel."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import activations

from singe_ops._attention import geglu, swiglu
from singe_ops._transformers.known_code import UnrecognisedError, is_known, require
from singe_ops._transformers.replacement import Replacement, is_unobserved

Gate = Callable[[Tensor, Tensor], Tensor]

_GATES: dict[type[nn.Module], tuple[str, Gate]] = {
    activations.SiLUActivation: ("silu", swiglu),
    activations.GELUTanh: ("gelu", geglu),
    activations.GELUActivation: ("gelu", functools.partial(geglu, approximate="none")),
}


class GatedMLP(Replacement):
    summary = "swiglu or geglu"

    _gates: ClassVar[dict[type, Gate]]
    act_fn: nn.Module

    @classmethod
    def adapt(cls) -> None:
        require(cls.stock.forward, "mlp")
        cls._gates = {nn.SiLU: swiglu} | {
            kind: gate for kind, (role, gate) in _GATES.items() if is_known(kind.forward, role)
        }

    @classmethod
    def check(cls, module: Any) -> None:
        kind = type(module.act_fn)
        if kind not in cls._gates:
            raise UnrecognisedError(f"no kernel matches its activation, {kind.__name__}")

    def forward(self, x: Tensor) -> Any:
        children = self._modules
        activation = self.act_fn
        gate = self._gates.get(type(activation))
        if gate is None or not is_unobserved(activation):
            return self.stock.forward(self, x)
        return children["down_proj"](gate(children["gate_proj"](x), children["up_proj"](x)))
