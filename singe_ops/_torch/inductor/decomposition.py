"""The decomposition of one call in ATen ops, as a graph in the form that Inductor takes.

It is the code that runs the op on devices without kernels, traced on the call's fake tensors.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch._prims_common import is_contiguous_or_false
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    statically_known_true,
    sym_eq,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from singe_ops._torch.inductor.nodes import tensors_of
from singe_ops._unobserved import restoring

# Inductor lacks arithmetic for the others, or rounds to them in its own way.
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def decomposition_of(call: fx.Node) -> fx.Graph | None:
    """A graph from `call.all_input_nodes` to the call's results, if Inductor can compute them."""
    op: Any = call.target
    values = [node.meta["val"] for node in call.all_input_nodes]

    def decompose(*given: Any) -> list[Tensor]:
        by_node = dict(zip(call.all_input_nodes, given, strict=True))
        args, kwargs = fx.map_arg((call.args, call.kwargs), by_node.__getitem__)

        def run() -> Any:
            torch.ops._singe.trace_decompositions(True)
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

        rounding = _Rounding(at_once=op is torch.ops.singe.fused.default)
        # A function mode would call the op afresh, and lose the choice of kernel.
        with torch._C.DisableTorchFunction(), rounding, _Filling(given) as filling:
            results = restoring(lambda: torch.ops._singe.trace_decompositions(False), run)
        return list(map(filling.value_of, pytree.tree_leaves(results)))

    result: Any = tensors_of(call)[0]
    try:
        with result.fake_mode, enable_python_dispatcher(), torch.no_grad():
            graph: fx.Graph = make_fx(decompose, select_decomp_table())(*values).graph
    except GuardOnDataDependentSymNode:
        return None
    graph.eliminate_dead_code()
    return graph if all(map(_is_faithful, graph.nodes)) else None


def _is_faithful(node: fx.Node) -> bool:
    value = node.meta.get("val")
    # Inductor would add by atomics, in an order that changes from run to run.
    scatters = node.target is torch.ops.aten.index_put.default
    return not scatters and (not isinstance(value, Tensor) or value.dtype in _DTYPES)


class _Rounding(TorchDispatchMode):
    """Inductor skips a cast to a half and back, unless the half's bits are used in between.

    They are used before the half is widened again. With `at_once`, they are used as soon as it is
    made, so that it also leaves the call rounded.
    """

    def __init__(self, at_once: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._at_once = at_once
        self._rounded: set[Tensor] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._to_copy.default:
            return func(*args, **kwargs or {})
        (x,) = args
        result = func(_through_bits(x) if x in self._rounded else x, **kwargs)
        if result.dtype in (torch.float16, torch.bfloat16):
            if self._at_once:
                return _through_bits(result)
            self._rounded.add(result)
        return result


def _through_bits(half: Tensor) -> Tensor:
    return (half.view(torch.int16) | 0).view(half.dtype)


class _Filling(TorchDispatchMode):
    """An op makes each result and then copies a value into it. A graph wants just the value."""

    def __init__(self, inputs: Iterable[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._taken = set(map(id, inputs))
        self._values: dict[Tensor, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default:
            self._values[args[0]] = args[1]
            return args[0]
        return func(*args, **kwargs or {})

    def value_of(self, result: Tensor) -> Tensor:
        """A new tensor with the dtype, shape and strides of `result`, and the value that it got."""
        value = self._values[result] = self._values[result].to(result.device, result.dtype)
        is_new = value._base is None and id(value) not in self._taken
        self._taken.add(id(value))
        layouts = [(*tensor.shape, *tensor.stride()) for tensor in (value, result)]
        if is_new and statically_known_true(sym_eq(*layouts)):
            return value
        order = result.dim_order()
        ordered = value.expand(result.shape).permute(order)
        # Inductor drops a needless clone only if it keeps every stride, even of a dim of size 1.
        is_dense = is_contiguous_or_false(ordered)
        dense = ordered.clone(memory_format=None if is_dense else torch.contiguous_format)
        return dense.permute([order.index(dim) for dim in range(result.dim())])
