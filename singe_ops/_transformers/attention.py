"""Attention modules: projections, rotary embedding, cache update and attention itself.

The config is not touched, since models may share one. So transformers goes on building the masks,
and its registry goes on choosing the attention function. Only where it picks its own sdpa or eager
function does a faster equivalent run.
"""

import sys
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor
from transformers.integrations import sdpa_attention as stock_sdpa

from singe_ops._attention import rope, rope_like
from singe_ops._transformers import cache as dynamic_cache
from singe_ops._transformers.eager import eager_attention
from singe_ops._transformers.known_code import UnrecognisedError, is_known, require
from singe_ops._transformers.norm import GemmaNorm
from singe_ops._transformers.replacement import Replacement, is_unobserved
from singe_ops._transformers.sdpa import sdpa_attention
from singe_ops._transformers.signature import Signature

# The keywords that the stock attention functions act on. They ignore all others.
_STOCK_ONLY_OPTIONS = ("cache", "is_causal", "position_bias", "softcap")


class Attention(Replacement):
    summary = "rope, kv_append, and attention on grouped heads"

    _role: ClassVar[str] = "llama attention"
    _signature: ClassVar[Signature]
    _modeling: ClassVar[Any]
    _cache_takes_options: ClassVar[bool]
    _cache_objection: ClassVar[str | None]
    # The stock functions that have a faster equivalent, or None if their code is not known.
    _stock_eager: ClassVar[object]
    _stock_sdpa: ClassVar[object]

    config: Any
    attention_dropout: float
    head_dim: int
    is_causal: bool
    layer_idx: int
    scaling: float

    @classmethod
    def adapt(cls) -> None:
        modeling = sys.modules[cls.stock.__module__]
        takes_options = is_known(cls.stock.forward, f"{cls._role} with cache options")
        if not takes_options:
            require(cls.stock.forward, cls._role)
        require(modeling.apply_rotary_pos_emb, "rope")
        require(modeling.rotate_half, "rotate half")
        cls._modeling = modeling
        cls._cache_takes_options = takes_options
        cls._signature = Signature(cls.stock.forward)
        cls._stock_eager = _if_known(modeling.eager_attention_forward, "eager", modeling)
        cls._stock_sdpa = _if_known(stock_sdpa.sdpa_attention_forward, "sdpa", stock_sdpa)
        try:
            dynamic_cache.check_cache_code()
            cls._cache_objection = None
        except UnrecognisedError as error:
            cls._cache_objection = str(error)

    def caveat(self) -> str | None:
        caveats = []
        if self._function() not in (type(self)._stock_eager, type(self)._stock_sdpa):
            name = self.config._attn_implementation
            caveats.append(f"its attention function: {name!r} is not code that the patch knows")
        if self._cache_objection:
            caveats.append(f"its cache update: {self._cache_objection}")
        return "; ".join(caveats) or None

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        options = self._signature.bind(args, kwargs)
        x, (cos, sin), mask, cache = [options.pop(name) for name in self._signature.names[:4]]
        function = self._function()
        is_ordinary = _is_ordinary(mask, options)
        is_eager = is_ordinary and function is type(self)._stock_eager
        is_sdpa = is_ordinary and function is type(self)._stock_sdpa

        q, k = self._queries_and_keys(x)
        v = self._heads_first(self._modules["v_proj"](x))
        # Eager attention's matmuls want whole heads. sdpa lays its result out as `q`, so there the
        # projections' order saves a copy before `o_proj`, and another in the backward pass.
        q, k = rope(q, k, cos, sin) if is_eager else rope_like(q, k, cos, sin)
        if cache is not None:
            k, v = self._update(cache, k, v, options)

        dropout = self.attention_dropout if self.training else 0.0
        weights = None
        if is_eager and (mask is None or mask.is_floating_point()):
            result, weights = eager_attention(q, k, v, mask, self.scaling, dropout)
        elif is_sdpa and not options.get("output_attentions"):  # The stock one warns of those.
            result = sdpa_attention(
                q, k, v, mask, self.scaling, dropout, self.is_causal, self.layer_idx
            )
        else:
            options.update(self._window_option())
            result, weights = function(
                self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **options
            )
            result = result.reshape(*x.shape[:-1], -1).contiguous()
        return self._modules["o_proj"](result), weights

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

    def _update(self, cache: Any, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        if not self._cache_objection:
            appended = dynamic_cache.append(cache, self.layer_idx, k, v)
            if appended is not None:
                return appended
        if self._cache_takes_options:
            return cache.update(k, v, self.layer_idx, kwargs=options)
        return cache.update(k, v, self.layer_idx)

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

    _role = "qwen3 attention"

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
        if isinstance(norm, GemmaNorm) and is_unobserved(norm):
            return super()._normed_heads(norm, projected)
        return norm(self._heads_first(projected))


def _if_known(function: Callable[..., Any], role: str, home: Any) -> object:
    return function if is_known(function, role) and is_known(home.repeat_kv, "repeat kv") else None


def _is_ordinary(mask: object, options: dict[str, Any]) -> bool:
    """Whether this call asks for nothing that only the stock attention functions offer."""
    for name in _STOCK_ONLY_OPTIONS:
        if options.get(name) is not None:
            return False
    return mask is None or (isinstance(mask, Tensor) and mask.dim() == 4)
