"""The global settings of torch that a trace depends on."""

import re
from collections.abc import Callable, Hashable

import torch
from torch import get_default_dtype, is_autocast_enabled
from torch._C import _is_any_autocast_enabled

from singe_ops._fuse.host import Host, is_same

_ABOUT_STATE = re.compile(
    r"_?(is|are|get|set|use|current|initial|manual)_\w+|backends|distributed|config|seed|\w+_count"
)
# These are about their argument, or `settings` covers them.
_HARMLESS = ("is_tensor", "set_grad_enabled", "get_default_dtype", "is_autocast_enabled")

# What a function may ask, since a trace can ask it again at each call.
QUESTIONS: tuple[Callable[[], bool], ...] = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.are_deterministic_algorithms_enabled,
    torch.compiler.is_compiling,
    torch.compiler.is_exporting,
    torch.cuda.is_available,
    torch.jit.is_scripting,  # type: ignore[attr-defined]
    torch.jit.is_tracing,  # type: ignore[attr-defined]
)


def settings() -> Hashable:
    """Those that decide the dtypes in every trace."""
    if _is_any_autocast_enabled():
        return get_default_dtype(), is_autocast_enabled("cpu"), is_autocast_enabled("cuda")
    return get_default_dtype()


def is_about_state(name: str) -> bool:
    """Whether a name in torch leads to its global state. Nothing but its wording tells."""
    is_harmless = name in _HARMLESS or hasattr(torch.Tensor, name)
    return bool(_ABOUT_STATE.fullmatch(name)) and not is_harmless


def pin_answer(host: Host, question: Callable[[], bool]) -> None:
    host.check(_require_answer, host.constant(question), host.constant(question()))


def _require_answer(question: Callable[[], bool], expected: bool) -> None:
    is_same(question(), expected)
