"""Turns a Python function into a program for `singe::fused`.

`traces` keeps a function's traces and picks one for each call. `tracing` makes a trace: it runs
the function under a `tracer`, on stand-ins whose operations `rules` writes to a `graph`. All that a
trace assumes, and all arithmetic among numbers, is a `host` program that runs before each launch.
A call like the one before it takes a `shortcut`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

_F = TypeVar("_F", bound=Callable[..., Any])


def fuse(fn: _F) -> _F:
    """Turns `fn`, an elementwise function of tensors and numbers, into one kernel.

    `fn` is written in ordinary torch. It may have many inputs and outputs, update inputs in place,
    and end in a reduction. It is traced once for each combination of dtypes and ranks; sizes and
    number arguments are run-time parameters. Its backward pass is fused too.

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
