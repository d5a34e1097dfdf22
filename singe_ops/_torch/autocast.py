"""Gives each op, under autocast, the dtype that its counterpart in torch gets.

An op whose counterpart has no rule has no kernel here.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from singe_ops._fuse import fuse
from singe_ops._ops.catalog import OVERLOADS, overload_named, register_kernel
from singe_ops._ops.counterparts import COUNTERPARTS, KEYS, has_rule, is_narrow
from singe_ops._ops.overloads import ops

# Takes a device type, an overload and its arguments.
_Rule: TypeAlias = Callable[..., Any]


def _widens(x: object, device: str) -> bool:
    return isinstance(x, Tensor) and is_narrow(x.dtype) and x.device.type == device


def _beneath(device: str, op: Any, *args: Any, **kwargs: Any) -> Any:
    key = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, KEYS[device]))
    with torch._C._ExcludeDispatchKeyGuard(key):
        return op(*args, **kwargs)


def _with_dtype(device: str, op: Any, x: Tensor, *args: Any, dtype: Any = None) -> Any:
    if dtype is None and _widens(x, device):
        dtype = torch.float32
    return _beneath(device, op, x, *args, dtype=dtype)


_fused = functools.cache(fuse)


def _as_program(device: str, op: Any, *args: Any) -> Any:
    """A fused function follows autocast too, and its casts cost no pass over memory."""
    if any(_widens(x, device) for x in args):
        return _fused(op)(*args)
    return _beneath(device, op, *args)


def _squared_difference(device: str, op: Any, *args: Any) -> Any:
    return _as_program(device, op, *args).contiguous()


def _cast_first(device: str, op: Any, x: Tensor, *args: Any) -> Any:
    wide = ops.cast.default(x, torch.float32) if _widens(x, device) else x
    return _beneath(device, op, wide, *args)


def _add_rms_norm(device: str, op: Any, x: Tensor, residual: Tensor, *args: Any) -> Any:
    """Only the norm has a rule, so the sum keeps its dtype."""
    if x.dtype != residual.dtype or not _widens(x, device):
        return _beneath(device, op, x, residual, *args)
    normed, total = _cast_first(device, op, x, residual, *args)
    return normed, ops.cast.default(total, x.dtype)


def _pad(
    device: str, op: Any, x: Tensor, pad: list[int], mode: str = "constant", *args: Any
) -> Any:
    kind, dims = {"reflect": "reflection", "replicate": "replication"}.get(mode), len(pad) // 2
    casts = kind and 1 <= dims <= 3 and has_rule(f"{kind}_pad{dims}d", device)
    return (_cast_first if casts else _beneath)(device, op, x, pad, mode, *args)


def _linear_cross_entropy(device: str, op: Any, *args: Any, **options: Any) -> Any:
    """The head is narrowed as `F.linear` is. The loss is float32 anyway."""

    def narrowed(tensor: Any) -> Any:
        is_eligible = tensor is not None and (
            tensor.dtype == torch.float32 or is_narrow(tensor.dtype)
        )
        return tensor.to(torch.get_autocast_dtype(device)) if is_eligible else tensor

    x, weight, target = args
    options["linear_bias"] = narrowed(options.get("linear_bias"))
    return _beneath(device, op, narrowed(x), narrowed(weight), target, **options)


def _usual_rule(op: str) -> _Rule:
    parameters = torch._C._get_schema(f"singe::{op}", "").arguments
    return _with_dtype if parameters[-1].name == "dtype" else _as_program


_RULES: dict[str, _Rule] = {
    **{op: _usual_rule(op) for op in COUNTERPARTS if op in OVERLOADS},
    **dict.fromkeys(["layer_norm", "masked_softmax", "rms_norm"], _cast_first),
    "squared_difference": _squared_difference,
    "add_rms_norm": _add_rms_norm,
    "pad": _pad,
    "linear_cross_entropy": _linear_cross_entropy,
}


def _run(rule: _Rule, device: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return rule(device, overload_named(name), *args, **kwargs)


_KERNELS = {
    (name, device): functools.partial(_run, rule, device, name)
    for device in KEYS
    for op, rule in _RULES.items()
    if has_rule(COUNTERPARTS[op], device)
    for name in OVERLOADS[op]
    if not name.endswith("out")  # as in torch, a destination keeps its dtype
}


def pending_kernel(name: str) -> Callable[..., Any] | None:
    """The kernel that autocast has yet to run for a call of this overload, if there is one."""
    kernels = (_KERNELS.get((name, device)) for device in KEYS if torch.is_autocast_enabled(device))
    return next(filter(None, kernels), None)


def _register() -> None:
    for (name, device), kernel in _KERNELS.items():
        register_kernel(name, KEYS[device], kernel)


_register()
