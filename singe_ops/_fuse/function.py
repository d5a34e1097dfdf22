"""What `fuse` returns, which takes each call by the cheapest way that is open to it."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from singe_ops._fuse.deferred_math import with_deferred_math
from singe_ops._fuse.foreach import foreach_of
from singe_ops._fuse.modules import fused_module
from singe_ops._fuse.shortcut import MISSED
from singe_ops._fuse.symbolic import for_export
from singe_ops._fuse.traces import Traces
from singe_ops._fuse.tracing import activity

_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def fused_version(fn: Any) -> Any:
    """An object stays outside the fused function, where a deep copy finds it and copies it."""
    if isinstance(fn, torch.nn.Module):
        return fused_module(fn, fused_version)
    if isinstance(fn, types.MethodType):
        return types.MethodType(_fused_function(fn.__func__), fn.__self__)
    if inspect.isroutine(fn) or isinstance(fn, _OPS):
        return _fused_function(fn)
    return types.MethodType(_fused_function(__call__), fn)


def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pickle stores a method as its object and its name, so this has a name that objects have."""
    return self(*args, **kwargs)


def _fused_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    traces = Traces(fn)

    def fused(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from singe_ops._fuse import dynamo

            return dynamo.call(traces.name, fn, args, kwargs)
        if activity.is_tracing:
            return with_deferred_math(fn)(*args, **kwargs)
        if is_exporting():
            trace, slots = traces.select(args, kwargs)
            return trace.assemble(for_export(trace, slots).run(slots))
        if not kwargs and (result := traces.shortcut(args)) is not MISSED:
            return result
        trace, slots = traces.select(args, kwargs)
        return trace.assemble(trace.run(slots))

    # Dynamo counts recompilations by code object, so each fused function gets its own.
    code = fused.__code__.replace(co_name=getattr(fn, "__name__", "fused"))
    own = types.FunctionType(code, globals(), closure=fused.__closure__)
    vars(own)["foreach"] = foreach_of(fused, traces)
    return functools.update_wrapper(own, fn, updated=())
