"""The layer, written twice over the same weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import singe_ops
from benchmarks.harness import ops
from benchmarks.harness.result import SINGE

PLAIN = "plain"
_EPS = 1e-5


@dataclass(frozen=True)
class Sizes:
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int


LLAMA_3_8B = Sizes(hidden=4096, mlp=14336, heads=32, kv_heads=8, head_dim=128)


class Weights(nn.Module):
    """Random, and scaled so that an error in any part of the layer shows in its result."""

    def __init__(self, sizes: Sizes, device: str) -> None:
        super().__init__()
        self.sizes = sizes
        self.n_rep = sizes.heads // sizes.kv_heads

        def norm() -> nn.Parameter:
            weight = torch.empty(sizes.hidden, dtype=torch.bfloat16, device=device)
            return nn.Parameter(weight.uniform_(0.5, 1.5))

        def linear(inputs: int, outputs: int) -> nn.Linear:
            layer = nn.Linear(inputs, outputs, bias=False, device=device, dtype=torch.bfloat16)
            nn.init.normal_(layer.weight, std=inputs**-0.5)
            return layer

        self.attention_norm = norm()
        self.q_proj = linear(sizes.hidden, sizes.heads * sizes.head_dim)
        self.k_proj = linear(sizes.hidden, sizes.kv_heads * sizes.head_dim)
        self.v_proj = linear(sizes.hidden, sizes.kv_heads * sizes.head_dim)
        self.o_proj = linear(sizes.heads * sizes.head_dim, sizes.hidden)
        self.mlp_norm = norm()
        self.gate_proj = linear(sizes.hidden, sizes.mlp)
        self.up_proj = linear(sizes.hidden, sizes.mlp)
        self.down_proj = linear(sizes.mlp, sizes.hidden)

    def project(self, x: Tensor) -> list[Tensor]:
        """The queries, keys and values, as views with heads ahead of tokens."""
        return [
            projection(x).unflatten(-1, (-1, self.sizes.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        ]


class GrowingCache(NamedTuple):
    """Concatenated with the new token at each step."""

    keys: Tensor
    values: Tensor


class StaticCache(NamedTuple):
    """Written in place at `position`. Attention sees the slots where `visible` is True."""

    keys: Tensor
    values: Tensor
    position: Tensor
    visible: Tensor


Cache = GrowingCache | StaticCache | None


def plain_layer(w: Weights, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache) -> list[Tensor]:
    """As transformers writes it. Gives the output, and any new cache of keys and values."""
    q, k, v = w.project(ops.RMS_NORM.eager(x, w.attention_norm, _EPS))
    q, k = ops.ROPE.eager(q, k, cos, sin)
    if isinstance(cache, StaticCache):
        cache.keys.index_copy_(2, cache.position, k)
        cache.values.index_copy_(2, cache.position, v)
        attended, new_cache = _attend_to_static(q, cache, ops.REPEAT_KV.eager, w.n_rep), []
    else:
        if cache is not None:
            k, v = torch.cat([cache.keys, k], 2), torch.cat([cache.values, v], 2)
        attended, new_cache = _attend(q, k, v), [] if k.requires_grad else [k, v]
    x = x + w.o_proj(attended.transpose(1, 2).contiguous().flatten(2))
    normed = ops.RMS_NORM.eager(x, w.mlp_norm, _EPS)
    return [x + w.down_proj(F.silu(w.gate_proj(normed)) * w.up_proj(normed)), *new_cache]


def singe_layer(w: Weights, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache) -> list[Tensor]:
    """As `plain_layer`, with singe's op wherever there is one."""
    q, k, v = w.project(singe_ops.rms_norm(x, w.attention_norm, _EPS))
    q, k = singe_ops.rope(q, k, cos, sin)
    if isinstance(cache, StaticCache):
        singe_ops.kv_append(cache.keys, cache.values, k, v, cache.position)
        attended, new_cache = _attend_to_static(q, cache, singe_ops.repeat_kv, w.n_rep), []
    else:
        if cache is not None:
            k, v = singe_ops.concat([cache.keys, k], 2), singe_ops.concat([cache.values, v], 2)
        attended, new_cache = _attend(q, k, v), [] if k.requires_grad else [k, v]
    attended = w.o_proj(singe_ops.transpose(attended, 1, 2).flatten(2))
    normed, x = singe_ops.add_rms_norm(attended, x, w.mlp_norm, _EPS)
    gated = singe_ops.swiglu(w.gate_proj(normed), w.up_proj(normed))
    return [singe_ops.add(x, w.down_proj(gated)), *new_cache]


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def _attend_to_static(
    q: Tensor, cache: StaticCache, repeat_kv: Callable[[Tensor, int], Tensor], n_rep: int
) -> Tensor:
    # The kernel that takes a mask cannot share heads, so transformers repeats them.
    k, v = repeat_kv(cache.keys, n_rep), repeat_kv(cache.values, n_rep)
    return F.scaled_dot_product_attention(q, k, v, cache.visible)


LAYERS = {PLAIN: plain_layer, SINGE: singe_layer}
