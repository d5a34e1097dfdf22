"""How a fused function runs under torch.compile. Importing this imports Dynamo.

A function that reads only its arguments enters Dynamo's graph as one opaque call, which the
backend's tracing turns into `singe::fused`. One that captures something is left to Dynamo as
Python, since a compiled graph checks only those captured values that Dynamo has seen read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.overrides import TorchFunctionMode

from singe_ops._fuse.arguments import OPTIONS, Layout, assemble
from singe_ops._fuse.captures import Captures
from singe_ops._fuse.composites import COMPOSITES
from singe_ops._fuse.host import Host
from singe_ops._fuse.names import name_of, rule_name_of
from singe_ops._fuse.rules import RULES
from singe_ops._fuse.symbolic import for_compile, for_export
from singe_ops._fuse.traces import traces_by_name
from singe_ops._ops.overloads import ops
from singe_ops._program.graph import Node, Output, Program
from singe_ops._program.text import write


def _rounding(dtype: torch.dtype) -> Program:
    """Gives its input back, but rounded even where Inductor would have kept it in float32."""
    half = Node("tensor", (), dtype)
    wide = Node("cast", (half,), torch.float32)
    rounded = Node("cast", (wide,), dtype)
    return Program((half, wide, rounded), (Output(rounded),))


_ROUNDING = {dtype: write(_rounding(dtype)) for dtype in (torch.float16, torch.bfloat16)}

# Only tensors may leave an opaque call. The rest of its result waits here, for Dynamo to fetch as a
# constant straight after it has run the call on fake tensors.
_last_result: dict[str, tuple[Layout, tuple[tuple[Any, ...], ...]]] = {}


def call(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not _is_self_contained(name) or not _is_plain((args, kwargs)):
        if _is_exporting():
            return function(*args, **kwargs)
        # Inside a checkpoint or a `cond`, Dynamo takes entering a mode for a side effect.
        return _disable_side_effect_safety_checks_for_current_subtracer(
            _rounding_halves, function, args, kwargs
        )
    computed = iter(_run(name, args, kwargs))
    layout, constants = _rest_of_result(name)
    return assemble(layout, iter([held[0] if held else next(computed) for held in constants]))


def _rounding_halves(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    with _RoundingHalves():
        return function(*args, **kwargs)


class _RoundingHalves(TorchFunctionMode):
    """Rounds every half, as torch does, since a step cannot know if its result will be stored."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype not in _ROUNDING:
            return result
        is_fusible, is_in_place = _kind_of(func)
        is_in_place = is_in_place or kwargs.get("inplace") or kwargs.get("out") is not None
        if not is_fusible or (not is_in_place and args and result is args[0]):
            return result
        (rounded,) = ops.fused.default(_ROUNDING[result.dtype], [result], [])
        return result.copy_(rounded) if is_in_place else rounded


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kind_of(func: Any) -> tuple[bool, bool]:
    """Whether a function can be fused, and whether its name says that it is in place."""
    name = name_of(func)
    rule_name = rule_name_of(name)
    return rule_name in RULES or rule_name in COMPOSITES, rule_name != name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Traced directly, it is true under torch.compile too in torch 2.11."""
    return torch.compiler.is_exporting()


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return all(_is_plain(item) for item in value)
    return isinstance(value, (Tensor, int, float, *OPTIONS))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_self_contained(name: str) -> bool:
    return Captures(Host([]), traces_by_name[name].function).are_empty


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    trace, slots = traces_by_name[name].select(args, kwargs)
    rewrite = for_export if torch.compiler.is_exporting() else for_compile
    leaves = rewrite(trace, slots).run(slots)
    computed = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    constants = tuple(() if isinstance(leaf, computed) else (leaf,) for leaf in leaves)
    _last_result[name] = (trace.layout, constants)
    return [leaf for leaf in leaves if isinstance(leaf, computed)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _rest_of_result(name: str) -> tuple[Layout, tuple[tuple[Any, ...], ...]]:
    return _last_result.pop(name)
