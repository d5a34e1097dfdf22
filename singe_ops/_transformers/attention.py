"""Attention modules: projections, rotary embedding, cache update and attention itself.

The config is not touched, since models may share one. So transformers goes on building the masks,
and its registry goes on choosing the attention function. Only where it picks its own sdpa or eager
function does a faster equivalent run.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor

from singe_ops._ops.decoding import decode_attention
from singe_ops._ops.matvec import rope_append
from singe_ops._transformers import attention_functions as functions
from singe_ops._transformers.eager import eager_attention
from singe_ops._transformers.fingerprint import module_of
from singe_ops._transformers.generation.cache import GraphCache
from singe_ops._transformers.guard import Function
from singe_ops._transformers.linear import LINEAR_CODE
from singe_ops._transformers.lora import call_projection
from singe_ops._transformers.norm import Norm
from singe_ops._transformers.projection import project
from singe_ops._transformers.replacement import Kinds, Replacement
from singe_ops._transformers.rope import Rope, rope_of, turn
from singe_ops._transformers.sdpa import MAX_DECODE_WIDTH, sdpa_attention
from singe_ops._transformers.shared_input import project_each

# The keywords that the stock attention functions act on. They ignore all others.
_STOCK_ONLY_OPTIONS = ("cache", "is_causal", "position_bias", "softcap")
_NORMS = ("q_norm", "k_norm")


class _Variant(NamedTuple):
    is_packed: bool = False
    """One projection gives queries, keys and values."""
    norms: Literal["projection", "heads", "transposed heads"] | None = None
    """What the norms of queries and keys take: `[B, S, H * D]`, `[B, S, H, D]`, `[B, H, S, D]`."""
    window: Literal["config", "module"] | None = None
    """Where it finds the window, for attention functions that take no mask."""
    passes_soft_cap: bool = False
    passes_sinks: bool = False
    may_skip_rope: bool = False
    argument_order: tuple[int, ...] = (0, 1, 2, 3)
    """Where its `forward` has the input, the rotary tables, the mask and the cache."""
    cache_takes_options: bool = False


_VARIANTS = {
    "llama attention": _Variant(),
    "gemma2 attention": _Variant(window="module", passes_soft_cap=True),
    "gemma3 attention": _Variant(norms="transposed heads", window="module"),
    "gpt-oss attention": _Variant(window="module", passes_sinks=True),
    "mistral attention": _Variant(window="config"),
    "olmo2 attention": _Variant(norms="projection"),
    "olmo3 attention": _Variant(norms="projection", window="module"),
    "phi3 attention": _Variant(is_packed=True, window="config"),
    "qwen2 attention": _Variant(window="module"),
    "qwen3 attention": _Variant(norms="heads", window="module"),
    "qwen-vl attention": _Variant(window="module", argument_order=(0, 4, 1, 3)),
    "smollm3 attention": _Variant(window="module", may_skip_rope=True),
}


class Attention(Replacement):
    summary = "rope, and attention on grouped heads"
    variants: ClassVar[dict[str, _Variant]] = _VARIANTS | {
        f"{role} with cache options": variant._replace(cache_takes_options=True)
        for role, variant in _VARIANTS.items()
    }
    variant: ClassVar[_Variant]
    rope_form: ClassVar[Rope]

    _modeling: ClassVar[Any]
    _eager: ClassVar[functions.AttentionFunction]

    config: Any
    attention_dropout: float
    attn_logit_softcapping: float | None
    head_dim: int
    layer_idx: int
    num_key_value_heads: int
    scaling: float
    sinks: Tensor
    use_rope: bool

    @classmethod
    def helpers(cls, variant: _Variant) -> list[Function]:
        return rope_of(module_of(cls.stock.forward))[1]

    @classmethod
    def argument_order(cls) -> Sequence[int]:
        return cls.variant.argument_order

    @classmethod
    def adapt(cls) -> None:
        super().adapt()
        modeling = module_of(cls.stock.forward)
        if vars(cls).get("_modeling") is not modeling:
            cls._modeling, cls._eager = modeling, functions.eager_function_of(modeling)
        cls.rope_form = rope_of(modeling)[0]
        cls._eager.check()
        functions.SDPA_FUNCTION.check()
        LINEAR_CODE.check()

    @classmethod
    def called_children(cls) -> list[str]:
        return [*cls.input_projections(), "o_proj", *(_NORMS if cls.variant.norms else ())]

    def caveat(self) -> str | None:
        if caveat := super().caveat():
            return caveat
        function = self._function()
        objection: str | None = (
            f"{self.config._attn_implementation!r} is not code that the patch knows"
        )
        for known in (self._eager, functions.SDPA_FUNCTION):
            if known.is_chosen(function):
                objection = known.check()
        return objection and f"its attention function: {objection}"

    def fused_forward(
        self, x: Tensor, tables: Any, mask: Any, cache: Any, /, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        function = self._function()
        role = self._role_of(function) if _is_ordinary(x, mask, options) else None
        is_eager = role in functions.EAGER_ROLES

        q, k, v = self._heads(x)
        if self._has_rope():
            cos, sin = tables
            # Eager attention's matmuls want whole heads. sdpa lays its result out as `q`, so the
            # projections' order saves a copy before `o_proj`, and another in the backward pass.
            turned = turn(self.rope_form, q, k, cos, sin, keeps_order=not is_eager)
            q, k = turned or self._modeling.apply_rotary_pos_emb(q, k, cos, sin)
        if cache is not None:
            cache_options = {"kwargs": options} if self.variant.cache_takes_options else {}
            k, v = cache.update(k, v, self.layer_idx, **cache_options)

        dropout = self.attention_dropout if self.training else 0.0
        weights = None
        if is_eager and (mask is None or mask.is_floating_point()):
            extras = self._soft_cap_and_sinks(role)
            result, weights = eager_attention(q, k, v, mask, self.scaling, dropout, *extras)
        elif self._is_plain_sdpa(role) and not options.get("output_attentions"):  # That one warns.
            result = sdpa_attention(q, k, v, mask, self.scaling, dropout, self._is_causal())
        else:
            own = self._own_options()
            result, weights = function(
                self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **own, **options
            )
            result = result.reshape(*x.shape[:-1], -1).contiguous()
        return call_projection(self._modules["o_proj"], result), weights

    def decoded_children(self) -> Kinds:
        return dict.fromkeys(_NORMS, Norm) if self.variant.norms else {}

    def decoding_obstacle(self) -> str | None:
        role = self._role_of(self._function())
        if not (role in functions.EAGER_ROLES or self._is_plain_sdpa(role)):
            return "its attention function is not transformers' own sdpa or eager one"
        if self.variant.norms and any(_lacks_weight(self._modules[name]) for name in _NORMS):
            return "a norm of its heads has no weight"
        if not self._is_causal():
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
        children, norms = self._modules, self.variant.norms
        projections = (children[name] for name in self.input_projections())
        q, k, v = self._unpacked(project(x, *projections, norm=norm))
        head_norms = {}
        if norms == "projection":
            q, k = children["q_norm"](q), children["k_norm"](k)
        elif norms:
            head_norms = {name: children[name].as_prologue() for name in _NORMS}

        keys, values = cache.layers[self.layer_idx]
        pairs = slice(None if self._has_rope() else 0)
        q, k, v = (each.view(len(x), -1, 1, self.head_dim) for each in (q, k, v))
        q = rope_append(
            q,
            k,
            v,
            cache.cos[..., pairs],
            cache.sin[..., pairs],
            keys,
            values,
            cache.lengths,
            interleaved=self.rope_form.is_interleaved,
            **head_norms,
        )
        softcap, sinks = self._soft_cap_and_sinks(self._role_of(self._function()))
        attended = decode_attention(
            q,
            keys,
            values,
            cache.mask,
            lengths=cache.lengths,
            scale=self.scaling,
            window=cache.window,
            softcap=softcap,
            sinks=sinks,
        )
        return project(attended.flatten(1), children["o_proj"], residual=residual)[0]

    @classmethod
    def input_projections(cls) -> tuple[str, ...]:
        return ("qkv_proj",) if cls.variant.is_packed else ("q_proj", "k_proj", "v_proj")

    def _unpacked(self, projected: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.variant.is_packed:
            return projected
        queries = self.config.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        (packed,) = projected
        return packed.split_with_sizes([queries, keys, packed.shape[-1] - queries - keys], -1)

    def _heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, as `[B, H, S, D]`."""
        children = self._modules
        q, k, v = self._unpacked(
            project_each([children[name] for name in self.input_projections()], x)
        )
        if self.variant.norms is None:
            return self._heads_first(q), self._heads_first(k), self._heads_first(v)
        q, k = self._normed_heads(children["q_norm"], q), self._normed_heads(children["k_norm"], k)
        return q, k, self._heads_first(v)

    def _normed_heads(self, norm: Any, projected: Tensor) -> Any:
        norms = self.variant.norms
        if norms == "projection":
            return self._heads_first(norm(projected))
        # Where nothing can tell, normalise first, which keeps the memory order of the projection.
        if norms == "heads" or (isinstance(norm, Norm) and norm.may_be_fused_away()):
            return norm(projected.view(*projected.shape[:2], -1, self.head_dim)).transpose(1, 2)
        return norm(self._heads_first(projected))

    def _heads_first(self, projected: Tensor) -> Tensor:
        """`[B, S, H * D]` as `[B, H, S, D]`."""
        batch, length, _ = projected.shape
        if length == 1:  # One view in place of two, for decoding counts calls.
            return projected.view(batch, -1, 1, self.head_dim)
        return projected.view(batch, length, -1, self.head_dim).transpose(1, 2)

    def _has_rope(self) -> bool:
        return not self.variant.may_skip_rope or bool(self.use_rope)

    def _is_causal(self) -> bool:
        return getattr(self, "is_causal", True)

    def _function(self) -> Any:
        return self._modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, self._modeling.eager_attention_forward
        )

    def _role_of(self, function: Any) -> str | None:
        sdpa = functions.SDPA_FUNCTION
        return sdpa.role_if_chosen(function) or self._eager.role_if_chosen(function)

    def _is_plain_sdpa(self, role: str | None) -> bool:
        if role == functions.SDPA_THAT_REFUSES_A_SOFT_CAP:
            return not self.variant.passes_soft_cap or self.attn_logit_softcapping is None
        return role == functions.SDPA

    def _soft_cap_and_sinks(self, role: str | None) -> tuple[float | None, Tensor | None]:
        """Those that the attention function heeds."""
        is_capped = role == functions.EAGER_WITH_SOFT_CAP and self.variant.passes_soft_cap
        sinks = self.sinks if role == functions.EAGER_WITH_SINKS else None
        return self.attn_logit_softcapping if is_capped else None, sinks

    def _own_options(self) -> dict[str, Any]:
        """What the stock code adds to the keywords of an attention function."""
        variant = self.variant
        options: dict[str, Any] = {}
        if variant.window == "config":
            options["sliding_window"] = getattr(self.config, "sliding_window", None)
        elif variant.window == "module":
            options["sliding_window"] = self.sliding_window
        if variant.passes_soft_cap:
            options["softcap"] = self.attn_logit_softcapping
        if variant.passes_sinks:
            options["s_aux"] = self.sinks
        return options


# Pickles of earlier releases name these.
GemmaAttention = MistralAttention = Qwen2Attention = Qwen3Attention = Attention


def _lacks_weight(norm: Any) -> bool:
    return isinstance(norm, Norm) and norm.as_prologue().weight is None


def _is_ordinary(x: Tensor, mask: object, options: dict[str, Any]) -> bool:
    """Whether this call asks for nothing that only the stock attention functions offer."""
    for name in _STOCK_ONLY_OPTIONS:
        if options.get(name) is not None:
            return False
    if mask is None:
        return True
    # Surplus rows would pass for those of the query heads that pose as tokens.
    return isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[2] <= x.shape[1]
