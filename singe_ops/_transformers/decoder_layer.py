"""Decoder layers, with the residual add after attention fused into the next norm.

In training, the add after the MLP is part of its last matmul. Under autocast, the norms of a
float32 model write the dtype that the projections take.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from singe_ops._fuse import fuse
from singe_ops._transformers.attention import Attention
from singe_ops._transformers.autocast import autocast_dtype
from singe_ops._transformers.generation.cache import GraphCache
from singe_ops._transformers.linear import is_plain_linear
from singe_ops._transformers.mlp import GatedMLP
from singe_ops._transformers.norm import Norm
from singe_ops._transformers.replacement import Kinds, Replacement
from singe_ops._transformers.sparse_block import SparseBlock


class _Variant(NamedTuple):
    """The names of the modules before and after each branch, where it has them."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    drops_out: bool = False
    """The modules after the branches are dropouts. Otherwise all four are norms."""
    scales_branches: bool = False
    mlp_returns_scores: bool = False


class DecoderLayer(Replacement):
    summary = "residual adds, fused into a norm that follows"
    variants: ClassVar[dict[str, _Variant]] = {
        "decoder layer": _Variant(),
        "gemma decoder layer": _Variant(
            after_attention="post_attention_layernorm",
            before_mlp="pre_feedforward_layernorm",
            after_mlp="post_feedforward_layernorm",
        ),
        "glm4 decoder layer": _Variant(
            after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"
        ),
        "gpt-oss decoder layer": _Variant(mlp_returns_scores=True),
        "granite decoder layer": _Variant(scales_branches=True),
        "olmo2 decoder layer": _Variant(
            None, "post_attention_layernorm", None, "post_feedforward_layernorm"
        ),
        "phi3 decoder layer": _Variant(
            after_attention="resid_attn_dropout", after_mlp="resid_mlp_dropout", drops_out=True
        ),
    }
    variant: ClassVar[_Variant]

    residual_multiplier: float

    @classmethod
    def called_children(cls) -> list[str]:
        return ["self_attn", "mlp", *filter(None, cls.variant[:4])]

    def fused_forward(self, x: Tensor, /, **options: Any) -> Any:
        children, variant = self._modules, self.variant
        attention, mlp = children["self_attn"], children["mlp"]
        normed = x
        if variant.before_attention:
            normed = _norm_for(attention, children[variant.before_attention], x)
        attended, _ = attention(hidden_states=normed, **options)
        attended = self._end_branch(attended, variant.after_attention)

        norm = children[variant.before_mlp] if variant.before_mlp else None
        if norm is None:
            normed = x = x + attended
        elif dtype := _narrow_input_dtype(mlp, norm, x):
            normed, x = norm.narrowed(dtype, x, attended)
        elif _may_fuse(norm, Norm) and norm.can_add(attended, x):
            normed, x = norm.norm_and_sum(attended, x)
            ends_plainly = not (variant.after_mlp or variant.scales_branches)
            if ends_plainly and not variant.mlp_returns_scores and _may_fuse(mlp, GatedMLP):
                return mlp.add_onto(x, normed)
        else:
            x = x + attended
            normed = norm(x)

        fed = mlp(normed)
        if variant.mlp_returns_scores:
            fed, _ = fed
        return x + self._end_branch(fed, variant.after_mlp)

    def decoded_children(self) -> Kinds:
        variant = self.variant
        norms = (variant.before_attention, variant.before_mlp) if variant.drops_out else variant[:4]
        return {
            "self_attn": Attention,
            "mlp": (GatedMLP, SparseBlock),
            **dict.fromkeys(filter(None, norms), Norm),
        }

    def decoding_obstacle(self) -> str | None:
        variant = self.variant
        if self.training and getattr(self, "gradient_checkpointing", False):
            return "it is being checkpointed"
        for name in (variant.after_attention, variant.after_mlp):
            if variant.drops_out and name and type(self._modules[name]) is not nn.Dropout:
                return f"its {name} is not torch's dropout"
        return super().decoding_obstacle()

    def decode_step(self, x: Tensor, cache: GraphCache) -> Any:
        """`x` is `[B, hidden]`, as is the result."""
        variant = self.variant
        x = self._decode("self_attn", x, variant.before_attention, variant.after_attention, cache)
        return self._decode("mlp", x, variant.before_mlp, variant.after_mlp)

    def _end_branch(self, x: Tensor, after: str | None) -> Tensor:
        if after:
            x = self._modules[after](x)
        return x * self.residual_multiplier if self.variant.scales_branches else x

    def _decode(
        self, branch: str, x: Tensor, before: str | None, after: str | None, *arguments: Any
    ) -> Any:
        children, variant = self._modules, self.variant
        step, norm = children[branch].decode_step, children[before] if before else None
        if variant.scales_branches:
            return _add_scaled(x, step(x, norm, *arguments), self.residual_multiplier)
        if after and not variant.drops_out:
            return _add_normed(x, step(x, norm, *arguments), *children[after].as_prologue())
        return step(x, norm, *arguments, residual=x)


GemmaDecoderLayer = DecoderLayer  # Pickles of earlier releases name it.


def _may_fuse(module: Any, kind: type[Replacement]) -> bool:
    return isinstance(module, kind) and module.may_be_fused_away()


def _norm_for(branch: Any, norm: Any, x: Tensor) -> Any:
    dtype = _narrow_input_dtype(branch, norm, x)
    return norm.narrowed(dtype, x) if dtype else norm(x)


def _narrow_input_dtype(branch: Any, norm: Any, x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast `norm(x)` for each projection, if only they see it."""
    if x.dtype != torch.float32 or torch.compiler.is_compiling():  # Inductor fuses the casts.
        return None
    dtype = autocast_dtype(x)
    if dtype is None or not _may_fuse(norm, Norm):
        return None
    if _may_fuse(branch, Attention):
        names = branch.input_projections()
    elif _may_fuse(branch, GatedMLP):
        names = branch.variant.inputs
    else:
        return None
    return dtype if all(is_plain_linear(branch._modules[name]) for name in names) else None


@fuse
def _add_scaled(residual: Tensor, x: Tensor, scale: float) -> Tensor:
    return residual + x * scale


@fuse
def _add_normed(
    residual: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float
) -> Tensor:
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return residual + (normed if weight is None else normed * (weight + offset))
