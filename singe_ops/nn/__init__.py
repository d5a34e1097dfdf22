"""Building blocks for hand-written models."""

import torch
from torch import Tensor

from singe_ops._ops import attention, movement
from singe_ops.nn._appender import Appender
from singe_ops.nn._losses import CrossEntropyLoss, LinearCrossEntropyLoss

__all__ = [
    "CrossEntropyLoss",
    "KVCache",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "apply_rotary_pos_emb",
    "repeat_kv",
]


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same arguments and state, in one kernel."""

    def forward(self, x: Tensor) -> Tensor:
        rank = len(self.normalized_shape)
        if x.shape[-rank:] != self.normalized_shape:
            raise RuntimeError(
                f"singe_ops.nn.RMSNorm: expected x to end in sizes {list(self.normalized_shape)}, "
                f"but got {list(x.shape)}"
            )
        eps = self.eps
        if eps is None:
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        if rank == 1:
            return attention.rms_norm(x, self.weight, eps)
        weight = self.weight.flatten() if self.elementwise_affine else None
        return attention.rms_norm(x.flatten(-rank), weight, eps).view(x.shape)


def repeat_kv(hidden_states: Tensor, n_rep: int) -> Tensor:
    """A drop-in for transformers' `repeat_kv`, which returns its input when `n_rep` is 1."""
    return hidden_states if n_rep == 1 else movement.repeat_kv(hidden_states, n_rep)


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    *,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A drop-in for transformers' `apply_rotary_pos_emb`. Results keep their inputs' memory order.

    `unsqueeze_dim` is where `cos` and `sin` lack the dim of the heads: 1 for `[B, H, S, D]` and 2
    for `[B, S, H, D]`, or one less if they are `[S, D]`. `rotary_dim` is as in `singe_ops.rope`.
    """
    if rotary_dim is None:
        attention.refuse_ambiguous_tables("singe_ops.nn.apply_rotary_pos_emb", q, cos)
    heads_from_end = unsqueeze_dim if unsqueeze_dim < 0 else unsqueeze_dim - cos.dim() - 1
    if heads_from_end == -3:
        return attention.rope_like(q, k, cos, sin, rotary_dim=rotary_dim)
    if heads_from_end == -2:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        q, k = attention.rope_like(q, k, cos, sin, rotary_dim=rotary_dim)
        return q.transpose(1, 2), k.transpose(1, 2)
    raise ValueError(
        f"singe_ops.nn.apply_rotary_pos_emb: expected unsqueeze_dim to be {cos.dim() - 2} or "
        f"{cos.dim() - 1} for a {cos.dim()}-d cos, but got {unsqueeze_dim}"
    )


class KVCache:
    """The keys and values of one attention layer. A new token does not copy the earlier ones.

    `keys` and `values` are `[B, H, S, D]`, or None while the cache is empty. Assign to them to
    crop, reorder or clear it. A tensor that the cache has returned never changes afterwards.
    """

    def __init__(self) -> None:
        self.keys: Tensor | None = None
        self.values: Tensor | None = None
        self._appender = Appender()

    @property
    def length(self) -> int:
        """The number of tokens held."""
        return 0 if self.keys is None else self.keys.shape[2]

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Appends `k` and `v` along dim 2, and returns all the keys and values.

        Tensors that need gradients are concatenated instead, as they are under `torch.compile`.
        """
        if k.dim() != 4 or v.dim() != 4 or k.shape[2] != v.shape[2]:
            raise RuntimeError(
                "singe_ops.nn.KVCache: expected k and v to be [B, H, S, D] with the same S, "
                f"but got {list(k.shape)} and {list(v.shape)}"
            )
        self.keys, self.values = self._appender.append(self.keys, self.values, k, v)
        return self.keys, self.values
