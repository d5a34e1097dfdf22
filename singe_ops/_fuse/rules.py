"""How each fusable torch function is written as nodes, by the name that torch gives it.

A rule takes the graph and then the function's own arguments, with nodes in the place of tensors.
One rule serves every spelling: operator, method, function and op, in place or not.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from singe_ops._fuse.conversions import require_fit, require_integer_fit
from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.factories import FACTORIES
from singe_ops._fuse.gathers import GATHERS
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.joins import cat, stack
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.numbers import pinned
from singe_ops._fuse.shapes import wrapped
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
    "div": "divide true_divide",
    "eq": "__eq__",
    "floor_divide": "__floordiv__",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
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

# Where torch has a method such as `add_` for an operator such as `+=`, it passes that instead.
AUGMENTED = {f"__i{name}__": f"__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}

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


def _tensor(
    graph: Graph, data: Any, *, dtype: torch.dtype | None = None, device: object = None
) -> Node:
    number = graph.node(data)
    natural = torch.get_default_dtype() if isinstance(data, float) else number.dtype
    require_integer_fit(dtype or natural, data)
    return graph.cast(number, dtype or natural)


def _reduce(
    operation: str,
    parameters: tuple[Node, ...],
    graph: Graph,
    a: Node,
    dim: Any = None,
    keepdim: Any = False,
    *,
    dtype: torch.dtype | None = None,
) -> Node:
    dims = _reduced_dims(operation, pinned(dim), a.rank or 0)
    operand = graph.cast(a, dtype) if dtype else a
    result = graph.reduce(operation, (operand, *parameters), dims, bool(keepdim))
    return graph.convert(result, dtype or result.dtype)


def _reduced_dims(operation: str, dim: Any, rank: int) -> tuple[int, ...]:
    """Counted from the end. A 0-d tensor takes the dims of a 1-D one, and has none to reduce."""
    named = [] if dim is None else list(dim) if isinstance(dim, Sequence) else [dim]
    # In torch, an empty list means no dim to `all` and `any`, and every dim to the others.
    if dim is None or not (named or operation in ("all", "any")):
        return tuple(range(-rank, 0))
    dims = {wrapped(one, rank) - max(rank, 1) for one in named}
    if len(dims) < len(named):
        refuse(f"expected each dim at most once, but got {named}", RuntimeError)
    return tuple(sorted(dims)) if rank else ()


def _norm(graph: Graph, a: Node, ord: Any = 2, *args: Any, **options: Any) -> Node:
    order = 2.0 if isinstance(ord, str) and ord == "fro" else float(ord)
    return _reduce("vector_norm", (graph.order(order),), graph, a, *args, **options)


def _extreme(name: str, graph: Graph, a: Node, b: Any = None, *args: Any, **options: Any) -> Any:
    if isinstance(b, Node):
        return graph.apply(f"{name}imum", a, b)
    if b is None and not options:
        return _reduce(f"a{name}", (), graph, a)
    return _with_index(name, graph, a, *(() if b is None else (b,)), *args, **options)


def _with_index(name: str, graph: Graph, a: Node, dim: Any, keepdim: Any = False) -> Any:
    """The first extreme gets the whole gradient, where `amax` shares it among ties."""
    dims, kind = _reduced_dims(name, pinned(dim), a.rank or 0), getattr(torch.return_types, name)
    if not dims:
        return kind((a, graph.spread(0, a, torch.int64)))
    length = graph.shapes.of(a)[dims[0]]
    if not length:
        refuse(f"expected the dim of `{name}` to have elements", IndexError)
    a, position = graph.cast(a, a.dtype), graph.iota(length, dims[0], a)
    extreme = graph.reduce(f"a{name}", [graph.apply("detach", a)], dims, True)
    is_extreme = graph.apply("logical_or", graph.apply("eq", a, extreme), graph.apply("isnan", a))
    index = graph.reduce("amin", [graph.apply("where", is_extreme, position, length)], dims, True)
    if a.dtype.is_floating_point:
        chosen = graph.apply("where", graph.apply("eq", position, index), a, 0)
        extreme = graph.reduce("sum", [chosen], dims, True)
    views = [] if keepdim else [graph.describe("squeeze", dims[0] + (a.rank or 0))]
    return kind((graph.view(extreme, *views), graph.view(index, *views)))


def _rules() -> dict[str, Rule]:
    bind = functools.partial
    by_arity: dict[int, Rule] = {1: _unary, 2: _binary, 3: _ternary}
    # Each row of the table serves the function of its name, unless that has a rule below.
    rules: dict[str, Rule] = {
        name: bind(_reduce, name, ()) if row.reduces else bind(by_arity[row.arity], name)
        for name, row in OPERATIONS.items()
        if row.arity and not row.gathers and name not in _VIEWS
    }
    rules |= {
        **{name: bind(_type, dtype=dtype) for name, dtype in _DTYPE_METHODS.items()},
        **FACTORIES,
        **GATHERS,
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
        "tensor": _tensor,
        "max": bind(_extreme, "max"),
        "min": bind(_extreme, "min"),
        "stack": stack,
        "cat": cat,
        "norm": _norm,
        "vector_norm": _norm,
        "linalg_vector_norm": _norm,
    }
    rules |= {other: rules[name] for name, others in _SYNONYMS.items() for other in others.split()}
    return rules | {other: bind(_reflected, rules[name]) for other, name in _REFLECTED.items()}


RULES = _rules()
