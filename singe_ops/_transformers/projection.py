"""The projections of a decoding step, with what comes before and after them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from singe_ops._ops import matvec
from singe_ops._ops.attention import geglu, swiglu
from singe_ops._ops.matvec import Gate

_GATES: dict[Gate, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": swiglu,
    "gelu": functools.partial(geglu, approximate="none"),
    "gelu_tanh": geglu,
}


def gated(gate: Gate, projected: Sequence[Tensor]) -> Tensor:
    """The activation of the first of two tensors times the second, or of the halves of one."""
    return _GATES[gate](*_in_two(projected, -1))


def project(
    x: Tensor,
    *projections: Any,
    norm: Any = None,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Sequence[Tensor]:
    """Each projection of `norm(x)`, for `x` of `[B, K]`. Plain ones take one launch in all.

    With `gate`, the only result is what `gated` makes of them. `residual` is added to an only
    result.
    """
    if all(_is_plain(each, x.dtype) for each in projections):
        weights = [each.weight for each in projections]
        biases = [each.bias for each in projections]
        if gate:
            weights, biases = list(_in_two(weights, 0)), list(_in_two(biases, 0))
        prologue = None if norm is None else norm.as_prologue()
        joined = matvec.project(
            x, weights, biases, norm=prologue, gate=gate, residual=residual, dtype=dtype
        )
        return [joined] if gate else joined.split_with_sizes([len(w) for w in weights], dim=1)

    x = x[:, None]  # They get the shape that transformers gives them.
    if norm is not None:
        x = norm(x)
    results = [each(x)[:, 0] for each in projections]
    if gate:
        results = [gated(gate, results)]
    if residual is not None:
        results = [residual + results[0]]
    return [result.to(dtype or result.dtype) for result in results]


def _in_two(parts: Sequence[Any], dim: int) -> Sequence[Any]:
    if len(parts) == 2:
        return parts
    return (None, None) if parts[0] is None else parts[0].chunk(2, dim)


def _is_plain(projection: Any, dtype: torch.dtype) -> bool:
    # A quantised weight may be a subclass of tensor in an ordinary `nn.Linear`.
    return type(projection) is nn.Linear and all(
        type(each) is nn.Parameter and each.dtype == dtype and each.is_contiguous()
        for each in (projection.weight, projection.bias)
        if each is not None
    )
