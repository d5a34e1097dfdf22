"""The registered ops, by family, for the rules that treat a whole family alike."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from singe_ops._ops.overloads import ops

# Those that take two operands and nothing else, and are an operation of programs by the same name.
BINARY = (
    *("mul", "pow", "hypot", "atan2", "logaddexp", "xlogy", "squared_difference", "swiglu"),
    *("maximum", "minimum", "fmod", "remainder", "eq", "ne", "lt", "le", "gt", "ge"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
)
ELEMENTWISE = (
    *BINARY,
    *("add", "sub", "div", "modulo", "geglu", "fma", "lerp", "clamp", "where", "cast"),
    *("masked_fill", "masked_fill_", "copy_", "materialize"),
)
REDUCTIONS = (
    *("sum", "mean", "prod", "nansum", "nanprod", "sum_square", "vector_norm", "logsumexp"),
    *("amax", "amin", "argmax", "argmin", "all", "any"),
)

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


def reduced_dims(reduction: str, dim: int | Sequence[int] | None) -> list[int] | None:
    """A reduction's `dim` as a program takes it, where None is every dim and `[]` is none."""
    if dim is None:
        return None
    dims = list(dim) if isinstance(dim, Sequence) else [dim]
    # In torch, an empty list means no dim to `all` and `any`, and every dim to the others.
    return dims if dims or reduction in ("all", "any") else None
