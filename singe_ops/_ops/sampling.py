"""Draws the next token from a model's logits."""

from torch import Generator, Tensor

from singe_ops._ops.overloads import call_overload, ops

__all__ = ["sample"]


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
