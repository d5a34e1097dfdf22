"""How each fusable torch function is written as nodes, by the name that torch gives it.

A rule takes the graph and then the function's own arguments, with nodes in the place of tensors.
One rule serves every spelling: operator, method, function and op, in place or not.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from singe_ops._fuse.conversions import require_fit, require_integer_fit
from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.factories import FACTORIES
from singe_ops._fuse.gathers import GATHERS
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.joins import cat, stack
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.reductions import REDUCTIONS
from singe_ops._program.graph import dtype_name
from singe_ops._program.operations import OPERATIONS

Rule = Callable[..., Any]  # gives a node, or a tuple of them

# The keywords of torch and of singe's schemas, as the rules name them.
KEYWORDS = {
    **dict.fromkeys(["input", "self", "x", "gate"], "a"),
    **dict.fromkeys(["other", "exponent", "end", "src", "fill_value", "up"], "b"),
    "weight": "c",
    "condition": "cond",
    "axis": "dim",
    "keepdims": "keepdim",
    "p": "ord",
}

# Torch's functions of these names are in `views`.
_VIEWS = ("detach", "expand")

_DTYPE_METHODS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}

_SYNONYMS = {
    "abs": "absolute",
    "atan2": "arctan2",
    "bitwise_and": "__and__ __rand__",
    "bitwise_left_shift": "__lshift__",
    "bitwise_not": "__invert__",
    "bitwise_or": "__or__ __ror__",
    "bitwise_right_shift": "__rshift__",
    "bitwise_xor": "__xor__ __rxor__",
    "cat": "concat concatenate",
    "clamp": "clip",
    "clone": "materialize",
    "digamma": "psi",
    "div": "divide true_divide",
    "eq": "__eq__",
    "floor_divide": "__floordiv__",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lgamma": "gammaln",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "remainder": "modulo",
    "sigmoid": "expit",
    "sign": "sgn",
    "sub": "subtract",
    "trunc": "fix",
}

_REFLECTED = {
    "rsub": "sub",
    "__rsub__": "sub",
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__rfloordiv__": "floor_divide",
    "__rmod__": "remainder",
    "__rpow__": "pow",
    "__rlshift__": "bitwise_left_shift",
    "__rrshift__": "bitwise_right_shift",
}

# These give back the very tensor that they got, if there is nothing to do.
MAY_ALIAS = {"to", "type", "type_as", "positive", *_DTYPE_METHODS}

# These may ask for their result on a device, which has to be that of their input.
NAMES_A_DEVICE = {
    "to",
    "type_as",
    *(f"{x}_like" for x in ("empty", "full", "ones", "rand", "randn", "zeros")),
}


def _unary(operation: str, graph: Graph, a: Any) -> Node:
    return graph.apply(operation, a)


def _binary(operation: str, graph: Graph, a: Any, b: Any) -> Node:
    return graph.apply(operation, a, b)


def _ternary(operation: str, graph: Graph, a: Any, b: Any, c: Any) -> Node:
    return graph.apply(operation, a, b, c)


def _reflected(rule: Rule, graph: Graph, a: Any, b: Any, **options: Any) -> Any:
    return rule(graph, b, a, **options)


def _scaled(operation: str, graph: Graph, a: Any, b: Any, *, alpha: Any = 1) -> Node:
    if type(alpha) is int and alpha == 1:
        return graph.apply(operation, a, b)
    result = graph.apply(f"{operation}_scaled", a, b, alpha)
    if isinstance(alpha, float) and not result.dtype.is_floating_point:
        refuse(f"expected an integer factor for {dtype_name(result.dtype)} operands", RuntimeError)
    require_integer_fit(result.dtype, alpha)
    return result


def _pow(graph: Graph, a: Any, b: Any) -> Node:
    result = graph.apply("pow", a, b)
    if isinstance(b, int) and not result.dtype.is_floating_point and b < 0:
        refuse("expected an exponent that is not negative for integers", RuntimeError)
    require_integer_fit(result.dtype, b)
    return result


def _where(graph: Graph, cond: Any, a: Any, b: Any) -> Node:
    result = graph.apply("where", cond, a, b)
    require_integer_fit(result.dtype, a, b)
    return result


def _addc(operation: str, graph: Graph, a: Any, tensor1: Any, tensor2: Any, value: Any = 1) -> Node:
    return _scaled("add", graph, a, graph.apply(operation, tensor1, tensor2), alpha=value)


def _div(graph: Graph, a: Any, b: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "trunc", "floor"):
        reason = f"expected rounding_mode None, 'trunc' or 'floor', but got {rounding_mode!r}"
        refuse(reason, RuntimeError)
    return graph.apply(f"div_{rounding_mode}" if rounding_mode else "div", a, b)


def _approximated(operation: str, approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        refuse(f"expected approximate 'none' or 'tanh', but got {approximate!r}", RuntimeError)
    return f"{operation}_tanh" if approximate == "tanh" else operation


def _gelu(graph: Graph, a: Node, approximate: str = "none") -> Node:
    return graph.apply(_approximated("gelu", approximate), a)


def _geglu(graph: Graph, a: Node, b: Node, approximate: str = "tanh") -> Node:
    return graph.apply(_approximated("geglu", approximate), a, b)


def _clamp(graph: Graph, a: Node, min: Any = None, max: Any = None) -> Node:
    if min is None and max is None:
        refuse("expected min or max for clamp, but both are None", RuntimeError)
    if min is None or max is None:
        operation, bound = ("clamp_max", max) if min is None else ("clamp_min", min)
        result = graph.apply(operation, a, bound)
    else:
        result = graph.apply("clamp", a, min, max)
    require_integer_fit(result.dtype, min, max)
    return result


def _masked_fill(graph: Graph, a: Node, mask: Node, value: Any) -> Node:
    if mask.dtype not in (torch.bool, torch.uint8):
        refuse(f"expected a mask of bool or uint8, but got {dtype_name(mask.dtype)}", RuntimeError)
    require(not (isinstance(value, Node) and value.rank), "a number or a 0-d tensor as the value")
    require_fit(value, a.dtype)
    return graph.apply("masked_fill", a, mask, value)


def _round(graph: Graph, a: Node, *, decimals: Any = 0) -> Node:
    if decimals == 0:
        return graph.apply("round", a)
    require(a.dtype.is_floating_point, "a floating-point operand for `round` with decimals")
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    scale = 10.0 ** abs(decimals)
    return graph.apply(back, graph.apply("round", graph.apply(there, a, scale)), scale)


def _nan_to_num(
    graph: Graph, a: Node, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Node:
    if not a.dtype.is_floating_point:
        return graph.apply("where", graph.apply("isnan", a), a, a)
    a, limits = graph.cast(a, a.dtype), torch.finfo(a.dtype)
    result = graph.apply("masked_fill", a, graph.apply("isnan", a), 0.0 if nan is None else nan)
    for infinity, given, limit in ((math.inf, posinf, limits.max), (-math.inf, neginf, limits.min)):
        is_infinite = graph.apply("eq", a, infinity)
        result = graph.apply("masked_fill", result, is_infinite, limit if given is None else given)
    return result


def _to(graph: Graph, a: Node, *targets: Any, **options: Any) -> Node:
    """The tracer has already checked a device among the targets."""
    if "memory_format" in options:
        refuse("cannot fuse `to` with a memory_format; use `contiguous`, or call it outside")
    dtypes = [target.dtype if isinstance(target, Node) else target for target in targets]
    dtypes += [options.get("dtype"), options["b"].dtype if "b" in options else None]
    return graph.cast(a, next((one for one in dtypes if isinstance(one, torch.dtype)), a.dtype))


def _type(graph: Graph, a: Node, dtype: object = None, non_blocking: bool = False) -> Node:
    if not isinstance(dtype, torch.dtype):
        refuse("cannot fuse `type` without a torch.dtype")
    return graph.cast(a, dtype)


def _full_like(
    graph: Graph, a: Node, b: Any, *, dtype: torch.dtype | None = None, device: object = None
) -> Node:
    require_fit(b, dtype or a.dtype)
    return graph.spread(b, a, dtype or a.dtype)


def _copy(graph: Graph, a: Node, b: Any, non_blocking: bool = False) -> Node:
    return graph.spread(b, a, a.dtype)


def _rules() -> dict[str, Rule]:
    bind = functools.partial
    by_arity: dict[int, Rule] = {1: _unary, 2: _binary, 3: _ternary}
    # Each row of the table serves the function of its name, unless that has a rule below.
    rules: dict[str, Rule] = {
        name: bind(by_arity[row.arity], name)
        for name, row in OPERATIONS.items()
        if row.arity and not (row.reduces or row.gathers or name in _VIEWS)
    }
    rules |= {
        **{name: bind(_type, dtype=dtype) for name, dtype in _DTYPE_METHODS.items()},
        **FACTORIES,
        **GATHERS,
        **REDUCTIONS,
        "add": bind(_scaled, "add"),
        "sub": bind(_scaled, "sub"),
        "addcmul": bind(_addc, "mul"),
        "addcdiv": bind(_addc, "div"),
        "div": _div,
        "floor_divide": bind(_binary, "div_floor"),
        "gelu": _gelu,
        "geglu": _geglu,
        "clamp": _clamp,
        "clamp_min": lambda graph, a, min: _clamp(graph, a, min=min),
        "clamp_max": lambda graph, a, max: _clamp(graph, a, max=max),
        "round": _round,
        "where": _where,
        "pow": _pow,
        "masked_fill": _masked_fill,
        "nan_to_num": _nan_to_num,
        "to": _to,
        "type": _type,
        "cast": _type,
        "type_as": lambda graph, a, b: graph.cast(a, b.dtype),
        "clone": lambda graph, a: a,
        "positive": lambda graph, a: a,
        "copy": _copy,
        "fill": lambda graph, a, value: _full_like(graph, a, value),
        "zero": lambda graph, a: _copy(graph, a, 0),
        "full_like": _full_like,
        "zeros_like": bind(_full_like, b=0),
        "empty_like": bind(_full_like, b=0),
        "ones_like": bind(_full_like, b=1),
        "stack": stack,
        "cat": cat,
    }
    rules |= {other: rules[name] for name, others in _SYNONYMS.items() for other in others.split()}
    return rules | {other: bind(_reflected, rules[name]) for other, name in _REFLECTED.items()}


RULES = _rules()
