"""A set of experts in prefill and training: transformers' grouped matmuls, and little else.

Each token has a row for each expert that it chose, and the rows are sorted by expert. A row's
routing weight goes in with its gate, where rows are narrow. What is left on either side is a copy
of tokens to rows and a sum of rows to tokens, and each of those is the other's gradient.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from singe_ops._fuse import fuse
from singe_ops._ops.matvec import project_by_experts
from singe_ops._transformers.fingerprint import closure_of, decorators_and_body, undecorated
from singe_ops._transformers.guard import Function
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.mlp import check_activation, gate_for, read_activations
from singe_ops._transformers.projection import gated
from singe_ops._transformers.replacement import Replacement, has_no_hooks
from singe_ops._transforms import is_transformed

# By role. Not every release has the last.
_FUNCTIONS = {
    "grouped experts": "grouped_mm_experts_forward",
    "batched experts": "batched_mm_experts_forward",
    "automatic experts": "auto_experts_forward",
}
_MATMULS = ("_batched_linear", "_grouped_linear", "_grouped_mm")


class _Variant(NamedTuple):
    is_clamped: bool
    """As in gpt-oss: its own gate, on interleaved columns of transposed weights with biases."""


class Experts(Replacement):
    summary = "grouped matmuls, with the gather, gate and weighted sum fused"
    variants: ClassVar[dict[str, _Variant]] = {
        "experts": _Variant(is_clamped=False),
        "gpt-oss experts": _Variant(is_clamped=True),
    }
    variant: ClassVar[_Variant]

    _registry: ClassVar[Any]

    config: Any
    act_fn: nn.Module
    alpha: float
    limit: float
    num_experts: int
    gate_up_proj: Tensor
    gate_up_proj_bias: Tensor
    down_proj: Tensor
    down_proj_bias: Tensor

    @classmethod
    def helpers(cls, variant: _Variant) -> list[Function]:
        _registry_of(cls.stock)
        gate = Function(moe, "_default_apply_gate", ("experts' gate",))
        if variant.is_clamped:
            gate = Function(cls.stock, "_apply_gate", ("gpt-oss gate",))
        known = [
            Function(moe, name, (role,)) for role, name in _FUNCTIONS.items() if hasattr(moe, name)
        ]
        return [gate, *known, *(Function(moe, name) for name in _MATMULS)]

    @classmethod
    def adapt(cls) -> None:
        super().adapt()
        cls._registry = _registry_of(cls.stock)
        read_activations()

    @classmethod
    def check(cls, module: Any) -> None:
        if not _has_known_gate(module, cls):
            raise UnrecognisedError("it has a gate of its own")
        is_clamped = cls.variant.is_clamped
        layout = module.has_gate, module.has_bias, module.is_transposed
        if layout != (True, is_clamped, is_clamped) or getattr(
            module, "has_post_expert_norm", False
        ):
            raise UnrecognisedError("its weights are not those that its code expects")
        if not is_clamped:
            check_activation(module.act_fn)

    def matches_stock(self) -> bool:
        return self._guard.holds() and _has_known_gate(self, type(self))

    def fused_forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Any:
        if not self._is_plain_call(x, choices, weights):
            return self.stock.forward(self, x, choices, weights)
        is_clamped, count = self.variant.is_clamped, self.num_experts
        # A choice past the last expert stands for none.
        weights, choices = weights.masked_fill(choices >= count, 0), choices.clamp(max=count - 1)
        experts, order = choices.flatten().int().sort(stable=True)
        indices = torch.arange(max(count, len(order)), device=x.device, dtype=torch.int32)
        ends = torch.searchsorted(experts, indices[:count], right=True, out_int32=True)
        rows = (
            torch.empty_like(experts).scatter_(0, order, indices[: len(order)]).view(choices.shape)
        )
        tokens = order // choices.shape[1]
        row_weights = weights.flatten().gather(0, order)[:, None]

        def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
            return moe._grouped_linear(rows, weight, ends, bias=bias, is_transposed=is_clamped)

        spread = _tokens_to_rows(x, tokens, rows)
        if is_clamped:
            projected = project(spread, self.gate_up_proj, self.gate_up_proj_bias[experts])
            hidden = _clamped_gate(projected, row_weights, self.alpha, self.limit)
        else:
            hidden = _weighted_gate(
                project(spread, self.gate_up_proj), row_weights, gate_for(self.act_fn)
            )
        result = _rows_to_tokens(project(hidden, self.down_proj), tokens, rows)
        if is_clamped:
            bias = self.down_proj_bias
            shares = bias.new_zeros(len(x), count).scatter_add(1, choices, weights.to(bias.dtype))
            result = result + shares @ bias
        return result.to(x.dtype)

    def decoding_obstacle(self) -> str | None:
        known = [
            undecorated(self.stock.forward),
            *(getattr(moe, n, None) for n in _FUNCTIONS.values()),
        ]
        if self._function() not in known or getattr(self, "_is_expert_parallel", False):
            return "its experts function is not transformers' own eager, batched or grouped one"
        try:
            self.check(self)
        except UnrecognisedError as error:
            return str(error)
        return super().decoding_obstacle()

    def decode_step(self, x: Tensor, norm: Any, experts: Tensor) -> Tensor:
        """What each of the `G` listed experts gives for `norm(x)`, as float32 `[G, B, hidden]`."""
        prologue = None if norm is None else norm.as_prologue()
        down, down_bias = self.down_proj, None
        if self.variant.is_clamped:
            weights, biases = [self.gate_up_proj.mT], [self.gate_up_proj_bias]
            projected = project_by_experts(x, experts, weights, biases, norm=prologue)
            hidden = _clamped_gate(projected, 1.0, self.alpha, self.limit)
            down, down_bias = down.mT, self.down_proj_bias
        else:
            halves, gate = self.gate_up_proj.chunk(2, 1), gate_for(self.act_fn)
            hidden = project_by_experts(x, experts, halves, [None] * 2, norm=prologue, gate=gate)
        return project_by_experts(hidden, experts, [down], [down_bias], dtype=torch.float32)

    def _function(self) -> Any:
        eager = undecorated(self.stock.forward)
        return self._registry.get_interface(self.config._experts_implementation, eager)

    def _is_plain_call(self, x: Tensor, choices: Tensor, weights: Tensor) -> bool:
        """Whether the stock code would run its grouped matmuls, on one device and eagerly."""
        if is_transformed() or type(x) is not Tensor or not len(x):
            return False
        # Expert parallelism works through hooks, and gives most rows to other devices.
        if not has_no_hooks(self) or getattr(self, "_is_expert_parallel", False):
            return False
        if type(self.gate_up_proj) not in (nn.Parameter, Tensor):
            return False
        if not self.variant.is_clamped and not (
            gate_for(self.act_fn) and has_no_hooks(self.act_fn)
        ):
            return False
        function = self._function()
        if function is vars(moe).get("auto_experts_forward"):
            chosen: str = vars(moe)["get_best_experts_implementation"](self, x, choices)
            return chosen == "grouped_mm"
        return function is moe.grouped_mm_experts_forward


def _registry_of(stock: Any) -> Any:
    """Where the decorator of its class looks up the function that a config names."""
    *decorators, _ = decorators_and_body(stock.forward)
    for closure in map(closure_of, decorators):
        if "experts_interface" in closure:
            return closure["experts_interface"]
    raise UnrecognisedError("its class lacks transformers' use_experts_implementation")


def _has_known_gate(module: Any, patched: type[Experts]) -> bool:
    gate = patched.stock._apply_gate if patched.variant.is_clamped else moe._default_apply_gate
    return type(module)._apply_gate is gate and "_apply_gate" not in module.__dict__


class _TokensToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        return _gather(x, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _rows_to_tokens(gradient, *ctx.saved_tensors), None, None


class _RowsToTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        return _gather_and_sum(x, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _tokens_to_rows(gradient, *ctx.saved_tensors), None, None


_tokens_to_rows: Callable[..., Tensor] = _TokensToRows.apply
_rows_to_tokens: Callable[..., Tensor] = _RowsToTokens.apply


@fuse
def _gather(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices]


@fuse
def _gather_and_sum(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices].sum(1).to(x.dtype)


@fuse
def _weighted_gate(projected: Tensor, weights: Tensor, gate: Any) -> Tensor:
    return (gated(gate, [projected]) * weights).to(projected.dtype)


@fuse
def _clamped_gate(projected: Tensor, weights: Tensor | float, alpha: float, limit: float) -> Any:
    gate, up = projected.unflatten(-1, (-1, 2)).unbind(-1)  # type: ignore[no-untyped-call]
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ((up + 1) * gate * torch.sigmoid(gate * alpha) * weights).to(projected.dtype)
