"""Looks into torch's dispatcher, and sets its modes."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def registered_overloads():
    names = torch._C._dispatch_get_all_op_names()
    return {name for name in names if name.startswith("singe::")}


@pytest.fixture(autouse=True)
def without_the_loop_over_samples():
    """torch falls back on one for any op without a rule, its own included."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


class SingeCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        self.count += overload.namespace == "singe"
        return overload(*args, **kwargs or {})


@contextmanager
def autocast(device, dtype=torch.bfloat16):
    """`torch.autocast`, which would turn itself off for CUDA where there is no GPU."""
    was_enabled, old_dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, was_enabled)
        torch.set_autocast_dtype(device, old_dtype)
