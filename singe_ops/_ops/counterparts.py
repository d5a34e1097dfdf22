"""Which of autocast's rules for ATen each op follows, alone and in a fused function.

Which ops torch has a rule for depends on the device and the version, so the dispatcher is asked.
All the rules that concern singe widen halves to float32, but that of a loss's linear head.
"""

import torch

from singe_ops._program.operations import OPERATIONS

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}

# An op that torch lacks follows the last step of its decomposition. `cat` has a rule on the CPU,
# but one that gives the dtype that it has anyway.
COUNTERPARTS = {
    **{name: row.autocast for name, row in OPERATIONS.items() if row.autocast},
    **{name: name for name in ("addcdiv", "addcmul")},
    **dict.fromkeys(["rms_norm", "add_rms_norm"], "rms_norm"),
    "linear_cross_entropy": "linear",
    **dict.fromkeys(["softmax", "masked_softmax"], "softmax.int"),
    "log_softmax": "log_softmax.int",
    "layer_norm": "layer_norm",
    "pad": "reflection_pad1d",
}

# These counterparts run in float32 only if an operand is float32, even a 0-d one.
IN_THE_WIDEST = ("addcdiv", "addcmul", "atan2")


def has_rule(counterpart: str, device: str) -> bool:
    """Whether autocast on this type of device changes an overload of ATen."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{counterpart}", KEYS[device])


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4
