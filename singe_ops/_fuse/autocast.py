"""Casts the operands of a traced operation, as autocast does those of the unfused one."""

from typing import Any

import torch

from singe_ops._fuse.composites import COMPOSITES
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.host import is_same, unary
from singe_ops._fuse.nodes import Node
from singe_ops._ops.counterparts import COUNTERPARTS, IN_THE_WIDEST, KEYS, has_rule, is_narrow

# Other names in `rules` for the ops that have counterparts.
_SPELLINGS = {
    **dict.fromkeys(["__rdiv__", "__rtruediv__"], "reciprocal"),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], "vector_norm"),
    "__rpow__": "pow",
    "arctan2": "atan2",
}

# A composite function follows the rule of its own name in ATen. Where it has none, torch computes
# it by other ops, and the rule of one of those may decide the dtype.
_DECIDED_BY = {
    **dict.fromkeys(["softmax", "softmin", "gumbel_softmax"], ("softmax.int",)),
    **dict.fromkeys(
        ["normalize", "pairwise_distance", "triplet_margin_with_distance_loss"],
        ("linalg_vector_norm",),
    ),
    "log_softmax": ("log_softmax.int",),
    "arcsin": ("asin",),
    "arccos": ("acos",),
    "cross_entropy": ("cross_entropy_loss", "nll_loss"),
    "gaussian_nll_loss": ("log",),
    "ldexp": ("pow.Tensor_Tensor",),
    "local_response_norm": ("pow.Tensor_Scalar",),
    "multilabel_soft_margin_loss": ("sum.dim_IntList",),
}
# Autocast narrows the operands of these.
_NARROWED = ("prelu",)


def autocast_operands(graph: Graph, name: str, operands: list[Any]) -> list[Any]:
    """The arguments that the function `name` runs on, under the present state of autocast."""
    for device in filter(torch.is_autocast_enabled, KEYS):
        counterpart = next((x for x in _counterparts(name, operands) if _has_rule(x, device)), None)
        if counterpart is None:
            continue
        nodes = [x for x in operands if isinstance(x, Node)]
        if name in _NARROWED:
            operands = [_narrowed(graph, x, device) for x in nodes]
            continue
        narrow = [x for x in nodes if is_narrow(x.dtype) and _lies_on(graph, x, device)]
        if counterpart not in IN_THE_WIDEST or (
            narrow and any(x.dtype == torch.float32 and _lies_on(graph, x, device) for x in nodes)
        ):
            casts = {id(x): graph.cast(x, torch.float32) for x in narrow}
            operands = [casts.get(id(x), x) for x in operands]
    return operands


def _counterparts(name: str, operands: list[Any]) -> tuple[str, ...]:
    if name not in COMPOSITES:
        counterpart = COUNTERPARTS.get(_SPELLINGS.get(name, name))
        return (counterpart,) if counterpart else ()
    if name == "ldexp" and not all(x.dtype.is_floating_point for x in operands):
        return ()  # torch has a kernel for integer exponents
    name = name.removeprefix("singe::")
    return _DECIDED_BY.get(name, (name,))


def _narrowed(graph: Graph, node: Node, device: str) -> Node:
    if node.dtype == torch.float64 or not _lies_on(graph, node, device):
        return node
    host = graph.host
    dtype = host.apply(unary, host.constant(device), torch.get_autocast_dtype)
    return graph.cast(node, host.pin(dtype, is_same))


def _has_rule(counterpart: str, device: str) -> bool:
    return torch._C._dispatch_has_kernel(f"aten::{counterpart}") and has_rule(counterpart, device)


def _lies_on(graph: Graph, node: Node, device: str) -> bool:
    """The trace comes to assume the answer. A 0-d tensor on the CPU follows those beside it."""
    host = graph.host
    slots = sorted(slot for _, slot in node.inputs)
    answers = (host.pin(host.apply(getattr, slot, f"is_{device}"), is_same) for slot in slots)
    return all(answers) if device == "cpu" else any(answers)
