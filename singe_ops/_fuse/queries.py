"""What a traced function may ask about a tensor, by the name that torch gives the question.

Dtypes and ranks are the same for every call of a trace. Sizes are numbers of the host program, and
a device is something that the trace comes to assume.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.nodes import Node
from singe_ops._fuse.numbers import pinned


def _size(graph: Graph, a: Node, dim: Any = None) -> Any:
    return torch.Size(graph.shapes.of(a)) if dim is None else graph.shapes.of(a)[pinned(dim)]


def device_of(graph: Graph, a: Node) -> torch.device:
    if not a.inputs:
        refuse("cannot tell the device of a tensor that is made from numbers alone")
    _, slot = max(a.inputs)
    device: torch.device = graph.host.pin(graph.host.apply(getattr, slot, "device"))
    return device


def _describe(graph: Graph, a: Node, *_: object, **__: object) -> str:
    return f"<traced {a.dtype} tensor of {a.rank} dims>"


QUERIES: dict[str, Callable[..., Any]] = {
    "dtype": lambda graph, a: a.dtype,
    "is_floating_point": lambda graph, a: a.dtype.is_floating_point,
    "is_complex": lambda graph, a: a.dtype.is_complex,
    "element_size": lambda graph, a: a.dtype.itemsize,
    "result_type": lambda graph, a, b: graph.apply("add", a, b).dtype,
    "ndim": lambda graph, a: a.rank,
    "dim": lambda graph, a: a.rank,
    "shape": _size,
    "size": _size,
    "__len__": lambda graph, a: _size(graph, a, 0),
    "numel": lambda graph, a: math.prod(_size(graph, a)),
    "device": device_of,
    "is_cuda": lambda graph, a: device_of(graph, a).type == "cuda",
    "is_cpu": lambda graph, a: device_of(graph, a).type == "cpu",
    "__repr__": _describe,
    "__format__": _describe,
}
