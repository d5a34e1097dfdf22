"""Keeps the dtypes of stock code that autocast does not change."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")


def ignoring_autocast(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a norm or a softmax that stands in for code which casts its result back by hand."""

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not torch.is_autocast_enabled("cuda"):  # neither has a rule on the CPU
            return function(*args, **kwargs)
        with torch.autocast("cuda", enabled=False):
            return function(*args, **kwargs)

    return call


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """The dtype that autocast gives `x` in a matmul, if it is on."""
    device = x.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on and x.dtype != torch.float64 else None
