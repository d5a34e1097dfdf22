"""The losses of a classifier or a language model."""

from torch import Tensor

from singe_ops._ops.overloads import call_overload, ops

__all__ = ["cross_entropy", "linear_cross_entropy"]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` of logits `[N, V]` and class indices `[N]`.

    Half logits give a float32 loss, with no float32 copy of them. With `softcap`, each logit first
    becomes `softcap * tanh(logit / softcap)`.
    """
    return call_overload(
        ops.cross_entropy,
        "default",
        None,
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        softcap=softcap,
    )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The `cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, a chunk at a time.

    `input` is `[..., H]`, `linear_weight` is `[V, H]`, and `target` is `[...]`.
    A mean or a sum computes the gradients at once, so call it under `no_grad` to evaluate.
    """
    return call_overload(
        ops.linear_cross_entropy,
        "default",
        None,
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        weight=weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
    )
