"""All that a call does, to hold a fused function against the unfused one."""

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from singe_ops import fuse


def tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def outcome(function, *args, **kwargs):
    """Calls `function` on copies. Gives its result, what became of them, and the gradients."""
    leaves = []

    def copy(x):
        if x.requires_grad:
            leaves.append(x := x.detach().requires_grad_())
        return x.clone()

    args, kwargs = pytree.tree_map_only(torch.Tensor, copy, (args, kwargs))
    result, given = function(*args, **kwargs), tensors_in((args, kwargs))
    if isinstance(function, torch.nn.Module):
        given += [*function.buffers(), *function.parameters()]
        leaves += [x for x in function.parameters() if x.requires_grad]
    if not leaves:
        return result, given
    moving = [y for y in tensors_in((result, given)) if y.requires_grad]
    total = sum((y * _weights(y)).sum() for y in moving)
    return result, given, torch.autograd.grad(total, leaves)


def _weights(y):
    return torch.arange(1, y.numel() + 1, device=y.device).view(y.shape).cos()


def assert_like_unfused(function, *args, **tolerances):
    """With gradients, and without them twice, since the second call takes the shortcut."""
    fused = fuse(function)
    plain = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
    moving = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), args
    )
    for given in (plain, plain, moving):
        expected = outcome(function, *given)
        assert_close(outcome(fused, *given), expected, equal_nan=True, **tolerances)
