"""Runs every op on DTensors, from the moment that the user's program imports them.

DTensor's own sharding strategies can neither change an argument for the shard at hand nor finish a
reduction across ranks, so the ops take over the whole call: see `dispatch`.
"""

from typing import Any

import torch

from singe_ops._ops.catalog import OVERLOADS
from singe_ops._torch.imports import when_imported

_library = torch.library.Library("singe", "FRAGMENT")  # type: ignore[no-untyped-call]


def _register() -> None:
    from torch._compile import _disable_dynamo
    from torch.distributed.tensor import DTensor

    dispatch = _disable_dynamo(_dispatch)
    for overloads in OVERLOADS.values():
        for overload in overloads:
            torch.library.register_torch_dispatch(overload, DTensor, dispatch, lib=_library)


def _dispatch(_class: type, op: Any, _types: Any, args: Any, kwargs: Any) -> Any:
    # Not in `_register`, which may run in the middle of these very modules' import.
    from singe_ops._torch.distributed.dispatch import dispatch

    return dispatch(op, args, kwargs)


when_imported("torch.distributed.tensor", _register, otherwise="its ops will refuse DTensors")
