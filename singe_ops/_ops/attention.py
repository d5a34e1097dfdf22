"""The ops between the matmuls of a transformer layer."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from singe_ops._ops.overloads import Direct, call, ops

__all__ = ["add_rms_norm", "geglu", "kv_append", "masked_softmax", "rms_norm", "rope", "swiglu"]

# Each argument costs about 0.2 µs to convert, so those at their default are left out.
_rope: Callable[..., tuple[Tensor, Tensor]] = ops.rope.default._op
_rms_norm: Direct = ops.rms_norm.default._op

rope_like: Callable[..., tuple[Tensor, Tensor]] = ops._rope_like.default
"""As the op `rope`, but each result has the memory order of its input."""


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    *,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The rotary embedding of `q`, `[B, Hq, S, D]`, and `k`, `[B, Hk, S, D]`, in one launch.

    The first `rotary_dim` channels turn, and the rest pass through. Channel `i` turns with channel
    `i + rotary_dim/2`, or with its neighbour if `interleaved`. `cos` and `sin` are `[B or 1, S, R]`
    or `[S, R]`, with an entry for each channel that turns or for each pair. Without `rotary_dim`
    they have one for each channel, and `R = D/2` is an error, since it could mean either.
    """
    if rotary_dim is None:
        refuse_ambiguous_tables("singe::rope", q, cos)
        if not interleaved and not is_dynamo_compiling():
            return _rope(q, k, cos, sin)
    results: tuple[Tensor, Tensor] = ops.rope.default(
        q, k, cos, sin, interleaved, rotary_dim=rotary_dim
    )
    return results


def refuse_ambiguous_tables(caller: str, q: Tensor, cos: Tensor) -> None:
    """The op itself cannot, since exported graphs hold such calls and mean partial rotary."""
    try:
        width, head_size = cos.shape[-1], q.shape[-1]
    except (AttributeError, IndexError):
        return  # the op says what is wrong with these
    if 2 * width == head_size and width > 0:
        raise RuntimeError(
            f"{caller}: expected rotary_dim, since cos has {width} channels for a head size of "
            f"{head_size}. Pass rotary_dim={head_size} if each entry serves a pair of channels and "
            f"all turn, or rotary_dim={width} if only the first {width} channels turn"
        )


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

    A floating `mask` is added. Unlike in sdpa, a bool one hides where it is True, `causal` aligns
    the last query with the last key, and a row that is hidden entirely gives NaN.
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
    token. A negative position skips its token. One past the caches fails as a bad index does in
    torch: on a GPU, by a device-side assertion. The op has no derivative.
    """
    overload = ops.kv_append.Tensor if isinstance(start, Tensor) else ops.kv_append.default
    overload(k_cache, v_cache, k, v, start)
