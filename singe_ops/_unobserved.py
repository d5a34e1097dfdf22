"""Changes torch's state for the length of one call, in ways that a Ctrl-C cannot leave half done.

A context manager written in Python can be interrupted between its change and its `try`, or as it
starts to undo the change. So these take a function, and use only torch's native guards, which undo
their change when they are dropped.
"""

import contextlib
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode

_P = ParamSpec("_P")
_R = TypeVar("_R")


def unobserved(function: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """Hides the torch calls of `function` from every mode, such as those of export."""
    pre_dispatch = torch._C.DispatchKeySet(torch._C.DispatchKey.PreDispatch)
    with (
        torch._C._EnableTorchFunction(),  # the next one does not undo itself when it is dropped
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisablePythonDispatcher(),
        torch._C._ExcludeDispatchKeyGuard(pre_dispatch),
        torch._C._DisableFuncTorch(),
    ):
        return function(*args, **kwargs)


def restoring(restore: Callable[[], object], action: Callable[[], _R]) -> _R:
    """Calls `action` and then `restore`, which must be harmless to repeat."""
    try:
        result = action()
        restore()
    except BaseException as error:
        try:
            _finish_context_managers(error)
            restore()
        except BaseException:  # an interrupt on top of the error
            restore()
            raise
        raise
    return result


def under_mode(mode: TorchFunctionMode, action: Callable[[], _R]) -> _R:
    depth = torch._C._len_torch_function_stack()

    def run() -> _R:
        torch._C._push_on_torch_function_stack(mode)
        return action()

    def pop() -> None:
        while torch._C._len_torch_function_stack() > depth:
            torch._C._pop_torch_function_stack()

    return restoring(pop, run)


def _finish_context_managers(error: BaseException) -> None:
    """Or one that was interrupted would undo its change later, when the traceback is dropped.

    Torch's Python functions take a mode off the stack with one, which would then put it back.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    # One that was interrupted before its first step is known only as the handler's caller.
    frames += [frame.f_back for frame in frames[-1:] if frame.f_back]
    for frame in reversed(frames):
        name = frame.f_code.co_name
        if frame.f_globals is vars(contextlib) and name in ("__enter__", "__exit__"):
            with contextlib.suppress(AttributeError):
                frame.f_locals["self"].gen.close()
