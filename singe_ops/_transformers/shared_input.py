"""Projections of one input in training, whose matmuls add up the input's gradient themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from singe_ops._transformers.autocast import autocast_dtype
from singe_ops._transformers.linear import as_rows, is_plainly_trained
from singe_ops._transformers.lora import call_projection


def project_each(projections: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """`[each(x) for each in projections]`, for any modules."""
    is_shared = x.requires_grad and len(projections) > 1
    if is_shared and all(is_plainly_trained(each, x) for each in projections):
        weights = [each.weight for each in projections]
        dtype = autocast_dtype(x)
        if dtype in (None, x.dtype):  # The gradient of a wider input is summed in its own dtype.
            weights = [each.to(dtype) for each in weights] if dtype else weights
            results: Sequence[Tensor] = _ProjectEach.apply(x, *weights)
            return results
    return [call_projection(each, x) for each in projections]


class _ProjectEach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        return tuple(nn.functional.linear(x, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        x, *weights = ctx.saved_tensors
        rows, flat = as_rows(x), list(map(as_rows, gradients))
        of_x = (flat[0] @ weights[0]).to(x.dtype)  # Autocast may be on by now.
        for gradient, weight in zip(flat[1:], weights[1:], strict=True):
            of_x.addmm_(gradient, weight)
        return of_x.view(x.shape), *(gradient.T @ rows for gradient in flat)
