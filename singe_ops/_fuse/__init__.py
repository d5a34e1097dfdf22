"""Turns a Python function into calls of `singe::fused`.

`traces` keeps a function's traces and picks one for each call. `tracing` makes a trace: it runs
the function under a `tracer`, on stand-ins whose operations `rules`, `views` and `composites` write
to a `graph`. A `schedule` cuts that into programs, with the host's `steps` around them. All that a
trace assumes, and all arithmetic among numbers, is a `host` program that runs before those. A call
like the one before it takes a `shortcut`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

_F = TypeVar("_F", bound=Callable[..., Any])


def fuse(fn: _F) -> _F:
    """Turns `fn`, a function of tensors and numbers, into one kernel, or as few as it can.

    `fn` is written in ordinary torch: elementwise work, reductions, views, gathers and dropout,
    with many inputs and outputs, and updates in place. It is traced once for each combination of
    dtypes and ranks; sizes and number arguments are run-time parameters. Its backward pass is
    fused too.

    For a module, it returns a module that shares the parameters, buffers and hooks of `fn`.

    `singe_ops.plan(fused, *args)` shows the program and its CUDA source.
    """
    if is_dynamo_compiling():
        return fn  # made inside the compiled region, which will fuse it
    if not callable(fn):
        raise TypeError(f"singe_ops.fuse: expected a function, but got {type(fn).__name__}")
    # Not at the top, so that only those who fuse pay for importing the tracer.
    from singe_ops._fuse.function import fused_version

    fused: _F = fused_version(fn)
    return fused
