"""The ops between the matmuls of a transformer layer."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from singe_ops._overloads import Direct, call, ops

# Each argument costs about 0.2 µs to convert, so those at their default are left out.
_rope: Callable[..., tuple[Tensor, Tensor]] = ops.rope.default
_rope_like: Callable[..., tuple[Tensor, Tensor]] = ops._rope_like.default
_rms_norm: Direct = ops.rms_norm.default._op


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """The rotary embedding of `q`, `[B, Hq, S, D]`, and `k`, `[B, Hk, S, D]`, in one launch.

    `cos` and `sin` are `[B or 1, S, R]` or `[S, R]`, and channels past `R` pass through. Channel
    `i` turns with channel `i + R/2`, or with its neighbour if `interleaved`.
    """
    return _rope(q, k, cos, sin, True) if interleaved else _rope(q, k, cos, sin)


def rope_like(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """As `rope`, but each result has the memory order of its input."""
    return _rope_like(q, k, cos, sin)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` over the root mean square of its last dim, times `weight + weight_offset`.

    The result has the dtype of `x`, whatever that of `weight`.
    """
    if out is None and weight_offset == 0.0 and not is_dynamo_compiling():
        return _rms_norm(x, weight, eps)
    return call(ops.rms_norm, out, x, weight, eps, weight_offset)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of `x + residual`, and that sum, in one pass."""
    results: tuple[Tensor, Tensor] = ops.add_rms_norm.default(
        x, residual, weight, eps, weight_offset
    )
    return results


def masked_softmax(
    x: Tensor,
    mask: Tensor | None = None,
    scale: float = 1.0,
    causal: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The softmax of `x * scale` over the last dim.

    A bool `mask` hides where it is True, and a floating one is added. `causal` aligns the last
    query with the last key. A row that is hidden entirely gives NaN, as in torch.
    """
    return call(ops.masked_softmax, out, x, mask, scale, causal)


def swiglu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`."""
    return call(ops.swiglu, out, gate, up)


def geglu(
    gate: Tensor,
    up: Tensor,
    approximate: Literal["tanh", "none"] = "tanh",
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`gelu(gate, approximate=approximate) * up`."""
    return call(ops.geglu, out, gate, up, approximate)


def kv_append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, start: int | Tensor) -> None:
    """Writes `k` and `v` into their caches at `start` along dim 2, in one launch.

    For CUDA graphs, `start` may be an int64 tensor, `[S]` or `[B, S]`, with the position of each
    token. Nothing is ever written outside the caches. The op has no derivative.
    """
    overload = ops.kv_append.Tensor if isinstance(start, Tensor) else ops.kv_append.default
    overload(k_cache, v_cache, k, v, start)
