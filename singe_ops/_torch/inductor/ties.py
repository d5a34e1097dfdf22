"""The gradient of a maximum goes to the elements that equal it, which takes the very same bits.

Inductor may compute one value twice, rounded in one place and not in the other. No element would
then equal the maximum, and the gradient would be NaN. So all of these calls stay kernels.
"""

from typing import Any

import torch
from torch import fx

from singe_ops._program.graph import Node
from singe_ops._program.lowering import is_program, lower
from singe_ops._program.text import read
from singe_ops._torch.inductor.nodes import readers_of

_ops: Any = torch.ops.singe


def calls_that_find_ties(call: fx.Node) -> list[fx.Node]:
    """The programs that compare with a maximum or a minimum of `call`, which may be one itself."""
    readers = list(filter(_compared_by, readers_of(call)))
    if readers and _gives_extreme(call):
        return readers
    return [call] if any(map(_is_extreme, _compared_by(call))) else []


def _compared_by(call: fx.Node) -> list[Node]:
    nodes = read(str(call.args[0])).nodes if call.target is _ops.fused.default else ()
    return [argument for node in nodes if node.operation == "eq" for argument in node.arguments]


def _gives_extreme(call: fx.Node) -> bool:
    if not is_program(call.target):
        return False
    args, kwargs = fx.map_arg((call.args, call.kwargs), lambda node: node.meta["val"])
    outputs = lower(call.target, *args, **kwargs).program.outputs
    return any(_is_extreme(output.node) for output in outputs)


def _is_extreme(node: Node) -> bool:
    while node.operation in ("cast", "detach", "expand"):
        node = node.arguments[0]
    return node.operation in ("amax", "amin")
