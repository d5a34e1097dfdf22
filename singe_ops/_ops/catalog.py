"""The registered ops and their overloads, for the subsystems that give each of them a kernel."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from singe_ops._ops.overloads import ops

# They have no derivative or batching rule, and no compiler has a faster form of them.
INFERENCE_ONLY = ("decode_attention", "sample")
# Each is several launches that reuse memory, which a compiler would undo.
LOSSES = ("cross_entropy", "_cross_entropy", "linear_cross_entropy", "_linear_cross_entropy")

_library: Any = torch.library.Library("singe", "IMPL")  # type: ignore[no-untyped-call, unused-ignore]


def _registered() -> dict[str, list[str]]:
    overloads = collections.defaultdict(list)
    for full_name in sorted(torch._C._dispatch_get_all_op_names()):
        if full_name.startswith("singe::"):
            overloads[full_name.removeprefix("singe::").partition(".")[0]].append(full_name)
    return dict(overloads)


# From a name such as "add" to those of its overloads, such as "singe::add.Tensor_Scalar".
OVERLOADS = _registered()


def overload_named(name: str) -> Any:
    """The overload that the dispatcher calls `name`."""
    op, _, overload = name.removeprefix("singe::").partition(".")
    return getattr(getattr(ops, op), overload or "default")


def register_kernel(name: str, key: str, kernel: Callable[..., Any]) -> None:
    """Has `kernel` take the calls of an overload at one dispatch key."""
    _library.impl(name, kernel, key)
