"""Attention modules: projections, rotary embedding, cache update and attention itself.

The config is not touched, since models may share one. So transformers goes on building the masks,
and its registry goes on choosing the attention function. Only where it picks its own sdpa or eager
function does a faster equivalent run.
"""

import sys
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations import sdpa_attention as stock_sdpa

from singe_ops._ops.attention import rope, rope_like
from singe_ops._ops.decoding import decode_attention
from singe_ops._ops.matvec import rope_append
from singe_ops._transformers.eager import eager_attention
from singe_ops._transformers.generation.cache import GraphCache
from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.known_code import is_known
from singe_ops._transformers.norm import GemmaNorm
from singe_ops._transformers.projection import project
from singe_ops._transformers.replacement import Replacement
from singe_ops._transformers.sdpa import MAX_DECODE_WIDTH, sdpa_attention

# The keywords that the stock attention functions act on. They ignore all others.
_STOCK_ONLY_OPTIONS = ("cache", "is_causal", "position_bias", "softcap")

_SDPA_GUARD = Guard(
    Function(stock_sdpa, "sdpa_attention_forward", ("sdpa",)),
    Function(stock_sdpa, "repeat_kv", ("repeat kv",)),
    Function(functional, "scaled_dot_product_attention"),
    # Not every release has these.
    *(
        Function(stock_sdpa, name)
        for name in ("use_gqa_in_sdpa", "pack_gqa")
        if hasattr(stock_sdpa, name)
    ),
)


class Attention(Replacement):
    summary = "rope, and attention on grouped heads"

    _role: ClassVar[str] = "llama attention"
    _modeling: ClassVar[Any]
    _cache_takes_options: ClassVar[bool]
    _eager_guard: ClassVar[Guard]

    config: Any
    attention_dropout: float
    head_dim: int
    is_causal: bool
    layer_idx: int
    scaling: float

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "stock" in vars(cls):
            cls._modeling = sys.modules[cls.stock.__module__]
            cls._eager_guard = Guard(
                Function(cls._modeling, "eager_attention_forward", ("eager",)),
                Function(cls._modeling, "repeat_kv", ("repeat kv",)),
                Function(functional, "softmax"),
                Function(functional, "dropout"),
                Function(torch, "matmul"),
            )

    @classmethod
    def stands_in_for(cls) -> list[Function]:
        return [
            Function(cls.stock, "forward", (cls._role, f"{cls._role} with cache options")),
            Function(cls._modeling, "apply_rotary_pos_emb", ("rope",)),
            Function(cls._modeling, "rotate_half", ("rotate half",)),
        ]

    @classmethod
    def adapt(cls) -> None:
        super().adapt()
        cls._cache_takes_options = not is_known(cls.stock.forward, cls._role)
        cls._eager_guard.check()
        _SDPA_GUARD.check()

    def caveat(self) -> str | None:
        if caveat := super().caveat():
            return caveat
        function = self._function()
        objection: str | None
        if function is self._modeling.eager_attention_forward:
            objection = self._eager_guard.check()
        elif function is stock_sdpa.sdpa_attention_forward:
            objection = _SDPA_GUARD.check()
        else:
            objection = f"{self.config._attn_implementation!r} is not code that the patch knows"
        return objection and f"its attention function: {objection}"

    def fused_forward(
        self, x: Tensor, tables: Any, mask: Any, cache: Any, /, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        function = self._function()
        is_ordinary = _is_ordinary(x, mask, options)
        is_eager = is_ordinary and self._is_stock_eager(function)
        is_sdpa = is_ordinary and _is_stock_sdpa(function)

        q, k = self._queries_and_keys(x)
        v = self._heads_first(self._modules["v_proj"](x))
        cos, sin = tables
        if cos.shape[1:] != q.shape[2:]:  # `rope` reads other tables otherwise than stock does.
            q, k = self._modeling.apply_rotary_pos_emb(q, k, cos, sin)
        elif is_eager:  # Its matmuls want whole heads.
            q, k = rope(q, k, cos, sin)
        else:
            # sdpa lays its result out as `q`, so the projections' order saves a copy before
            # `o_proj`, and another in the backward pass.
            q, k = rope_like(q, k, cos, sin)
        if cache is not None:
            cache_options = {"kwargs": options} if self._cache_takes_options else {}
            k, v = cache.update(k, v, self.layer_idx, **cache_options)

        dropout = self.attention_dropout if self.training else 0.0
        weights = None
        if is_eager and (mask is None or mask.is_floating_point()):
            result, weights = eager_attention(q, k, v, mask, self.scaling, dropout)
        elif is_sdpa and not options.get("output_attentions"):  # The stock one warns of those.
            result = sdpa_attention(q, k, v, mask, self.scaling, dropout, self.is_causal)
        else:
            window = self._window_option()
            result, weights = function(
                self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **window, **options
            )
            result = result.reshape(*x.shape[:-1], -1).contiguous()
        return self._modules["o_proj"](result), weights

    def decoding_obstacle(self) -> str | None:
        function = self._function()
        if not (_is_stock_sdpa(function) or self._is_stock_eager(function)):
            return "its attention function is not transformers' own sdpa or eager one"
        if not (self.is_causal and getattr(self.config, "is_causal", True)):
            return "it is not causal"
        if self.training and self.attention_dropout:
            return "its dropout is on"
        if self.head_dim > MAX_DECODE_WIDTH:
            return f"its heads are wider than {MAX_DECODE_WIDTH}"
        return super().decoding_obstacle()

    def decode_step(
        self, x: Tensor, norm: Any, cache: GraphCache, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + self(norm(x))`, for `x` of `[B, hidden]`. It adds the token to `cache`."""
        children = self._modules
        projections = children["q_proj"], children["k_proj"], children["v_proj"]
        q, k, v = (
            each.view(len(x), -1, 1, self.head_dim) for each in project(x, *projections, norm=norm)
        )
        keys, values = cache.layers[self.layer_idx]
        q = rope_append(
            q, k, v, cache.cos, cache.sin, keys, values, cache.lengths, **self._head_norms()
        )
        attended = decode_attention(
            q,
            keys,
            values,
            cache.mask,
            lengths=cache.lengths,
            scale=self.scaling,
            window=cache.window,
        )
        return project(attended.flatten(1), children["o_proj"], residual=residual)[0]

    def _head_norms(self) -> dict[str, Any]:
        return {}

    def _is_stock_eager(self, function: Any) -> bool:
        return function is self._modeling.eager_attention_forward and self._eager_guard.holds()

    def _function(self) -> Any:
        return self._modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, self._modeling.eager_attention_forward
        )

    def _queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        children = self._modules
        return self._heads_first(children["q_proj"](x)), self._heads_first(children["k_proj"](x))

    def _heads_first(self, projected: Tensor) -> Tensor:
        """`[B, S, H * D]` as `[B, H, S, D]`."""
        batch, length, _ = projected.shape
        if length == 1:  # One view in place of two, for decoding counts calls.
            return projected.view(batch, -1, 1, self.head_dim)
        return projected.view(batch, length, -1, self.head_dim).transpose(1, 2)

    def _window_option(self) -> dict[str, int | None]:
        """For attention functions that take no mask, as flash attention."""
        return {}


class MistralAttention(Attention):
    _role = "mistral attention"

    def _window_option(self) -> dict[str, int | None]:
        return {"sliding_window": getattr(self.config, "sliding_window", None)}


class Qwen2Attention(Attention):
    """Each layer has a window of its own."""

    _role = "qwen2 attention"

    sliding_window: int | None

    def _window_option(self) -> dict[str, int | None]:
        return {"sliding_window": self.sliding_window}


class Qwen3Attention(Qwen2Attention):
    """It also normalises each head of the queries and keys."""

    decoded_children = ("q_norm", "k_norm")

    _role = "qwen3 attention"

    def _head_norms(self) -> dict[str, Any]:
        return {name: self._modules[name].as_prologue() for name in ("q_norm", "k_norm")}

    def _queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        children = self._modules
        return (
            self._normed_heads(children["q_norm"], children["q_proj"](x)),
            self._normed_heads(children["k_norm"], children["k_proj"](x)),
        )

    def _normed_heads(self, norm: Any, projected: Tensor) -> Any:
        return norm(projected.view(*projected.shape[:2], -1, self.head_dim)).transpose(1, 2)


class GemmaAttention(Qwen3Attention):
    """Its norms take `[B, H, S, D]`."""

    _role = "gemma attention"

    def _normed_heads(self, norm: Any, projected: Tensor) -> Any:
        # Where nothing can tell, normalise first, which keeps the memory order of the projection.
        if isinstance(norm, GemmaNorm) and norm.may_be_fused_away():
            return super()._normed_heads(norm, projected)
        return norm(self._heads_first(projected))


def _is_stock_sdpa(function: Any) -> bool:
    return function is stock_sdpa.sdpa_attention_forward and _SDPA_GUARD.holds()


def _is_ordinary(x: Tensor, mask: object, options: dict[str, Any]) -> bool:
    """Whether this call asks for nothing that only the stock attention functions offer."""
    for name in _STOCK_ONLY_OPTIONS:
        if options.get(name) is not None:
            return False
    if mask is None:
        return True
    # Surplus rows would pass for those of the query heads that pose as tokens.
    return isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[2] <= x.shape[1]
