"""The projections of one decoding step, each with the small ops around it in the same launch."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from singe_ops._ops.movement import concat
from singe_ops._ops.overloads import ops
from singe_ops._program.graph import Node, Output, Program
from singe_ops._program.lowering import lower
from singe_ops._program.text import write

Gate: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]

# Past this many vectors a product is no longer bound by memory alone, and torch's matmul is faster.
MOST_VECTORS = 16

_private_ops: Any = torch.ops._singe


class Norm(NamedTuple):
    """The arguments of `rms_norm`."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    norm: Norm | None = None,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The products of `norm(x)`, `[B, K]`, with up to three `[N, K]` weights, side by side.

    With `gate`, there are two, and the result is the activation of the first times the second.
    `residual` is added last, and `dtype` is that of the result.
    """
    operands = [] if residual is None else [residual]
    finishing = gate, residual.dtype if residual is not None else None, dtype or x.dtype
    if x.shape[0] > MOST_VECTORS:
        x = ops.rms_norm.default(x, *norm) if norm else x
        products = list(map(functools.partial(torch.nn.functional.linear, x), weights, biases))
        if not gate and len(products) > 1:
            products = [concat(products, 1)]
        (result,) = ops.fused.default(_epilogue(x.dtype, *finishing), [*products, *operands], [])
    else:
        epilogue = _epilogue(torch.float32, *finishing)
        result = _private_ops.matvec.default(
            *_prologue(x, norm), weights, biases, epilogue, operands
        )
    return result  # type: ignore[no-any-return]


def project_by_experts(
    x: Tensor,
    experts: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    norm: Norm | None = None,
    gate: Gate | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As `project`, with each of the `G` listed `experts`, as `[G, B, N]`. Only those are read.

    Weights are `[E, N, K]` and biases `[E, N]`. `x` is `[B, K]`, or `[G, B, K]` if each expert has
    vectors of its own. A negative entry is skipped, and its results are left unwritten.
    """
    prologue = _prologue(x.flatten(0, -2), norm)
    epilogue = _epilogue(torch.float32, gate, None, dtype or x.dtype)
    result: Tensor = _private_ops.matvec.default(
        *prologue, weights, biases, epilogue, [], experts, x.dim() == 3
    )
    return result.view(len(experts), x.shape[-2], result.shape[1])


def rope_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Norms and turns one token's heads, writes `k` and `v` at `lengths - 1`, and returns `q`.

    `cos` and `sin` have an entry for each pair of channels that turns.
    """
    turned = q.new_empty(q.shape)
    # The op takes both weights, then both of eps, then both offsets.
    norms = zip(*(norm or (None, 0.0, 0.0) for norm in (q_norm, k_norm)), strict=True)
    options = [option for pair in norms for option in pair]
    _private_ops.rope_append.default(
        turned, k_cache, v_cache, q, k, v, cos, sin, lengths, *options, interleaved
    )
    return turned


def _prologue(x: Tensor, norm: Norm | None) -> Sequence[Any]:
    return lower(ops.rms_norm.default, x, *norm) if norm else (_copy(x.dtype), [x], [])


@functools.cache
def _copy(dtype: torch.dtype) -> str:
    x = Node("tensor", (), dtype)
    return write(Program((x,), (Output(x),)))


@functools.cache
def _epilogue(
    product: torch.dtype, gate: Gate | None, residual: torch.dtype | None, result: torch.dtype
) -> str:
    nodes: list[Node] = []

    def add(operation: str, *arguments: Node, dtype: torch.dtype = torch.float32) -> Node:
        nodes.append(Node(operation, arguments, dtype))
        return nodes[-1]

    def read(dtype: torch.dtype) -> Node:
        return add("cast", add("tensor", dtype=dtype))

    value = read(product)
    if gate:
        value = add("mul", add(gate, value), read(product))
    if residual:
        value = add("add", value, read(residual))
    output = Output(add("cast", value, dtype=result))
    return write(Program(tuple(nodes), (output,)))
