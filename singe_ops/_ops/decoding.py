"""The ops of decoding, which are for inference only."""

from torch import Generator, Tensor

from singe_ops._ops.overloads import call_overload, ops

__all__ = ["decode_attention", "sample"]


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The attention of `q`, `[B, Hq, T, D]`, over `k` and `v`, `[B, Hk, S, D]`, in one launch.

    The `T` queries, at most 16, are the last of each row's `lengths` keys, or of all `S`. Each sees
    no later key, and at most `window` keys. `mask` and `scale` are as in sdpa. `softcap` bounds the
    scores with a tanh, and `sinks` adds a logit with no value for each query head. The op has no
    derivative.
    """
    given = {
        "lengths": lengths,
        "scale": scale,
        "window": window,
        "softcap": softcap,
        "sinks": sinks,
    }
    options = {name: value for name, value in given.items() if value is not None}
    return call_overload(ops.decode_attention, "default", out, q, k, v, mask, **options)


def sample(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """One token for each row of `logits`, `[B, V]`, as int64 `[B]`, with no sort and no sync.

    The filters are transformers', in the order of the arguments, and a `top_k` of 0 keeps every
    token. From the same generator state it draws what `torch.multinomial` would. A row that is all
    `-inf`, or holds NaN or `inf`, gives token 0.
    """
    return call_overload(
        ops.sample,
        "default",
        None,
        logits,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        generator=generator,
    )
