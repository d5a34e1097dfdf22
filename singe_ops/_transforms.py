"""Whether something other than plain autograd follows the calls."""

import torch
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Under `torch.compile`, a transform of `torch.func`, or forward-mode autograd."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
