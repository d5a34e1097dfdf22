"""Whether a program may run on each rank's term of a sum."""

from collections.abc import Set

from singe_ops._program.graph import Node, Program
from singe_ops._program.operations import OPERATIONS
from singe_ops._torch.distributed.sharding_rule import holds_terms


def is_linear_in(program: Program, inputs: Set[Node]) -> bool:
    """Whether each output is linear in `inputs`, taken together."""
    dtypes = [node.dtype for node in inputs]
    dependent, linear = set(inputs), set(inputs)
    zeros: set[Node] = set()  # which are both independent and linear

    def is_linear(node: Node, moving: list[int]) -> bool:
        return all(
            (operand in linear or operand in zeros) if index in moving else operand not in dependent
            for index, operand in enumerate(node.operands)
        )

    for node in program.nodes:
        is_copy = node.operation in ("cast", "expand")
        if node.constant == 0 or (is_copy and node.arguments[0] in zeros):
            zeros.add(node)
        elif not dependent.isdisjoint(node.operands):
            dependent.add(node)
            if holds_terms(node.dtype, dtypes) and any(
                is_linear(node, moving) for moving in OPERATIONS[node.operation].linear
            ):
                linear.add(node)
    return all(output.node in linear for output in program.outputs)
