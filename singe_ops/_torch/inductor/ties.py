"""The gradient of a maximum goes to the elements that equal it, which takes the very same bits.

Inductor may compute one value twice, rounded in one place and not in the other. No element would
then equal the maximum, and the gradient would be NaN. So all of these calls stay kernels.
"""

from typing import Any

import torch
from torch import fx

from singe_ops._program import parse
from singe_ops._torch.inductor.nodes import readers_of, source_of

_ops: Any = torch.ops
_EXTREMES = (_ops.aten.amax.default, _ops.aten.amin.default)


def calls_that_find_ties(call: fx.Node, decomposition: fx.Graph) -> list[fx.Node]:
    """If a result of `call` is a maximum or a minimum, the programs that compare with it."""
    results = decomposition.output_node().all_input_nodes
    return list(filter(_tests_equality, readers_of(call))) if any(map(_is_extreme, results)) else []


def _is_extreme(node: fx.Node) -> bool:
    node = source_of(node)
    if node.target in (_ops.aten.clone.default, _ops.prims.convert_element_type.default):
        return _is_extreme(node.all_input_nodes[0])
    return node.target in _EXTREMES


def _tests_equality(call: fx.Node) -> bool:
    return call.target is _ops.singe.fused.default and any(
        value.operation == "eq" for value in parse(str(call.args[0])).values
    )
