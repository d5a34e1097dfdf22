"""Elementwise ops shard along any dim. They differ only in where they are linear."""

from collections.abc import Sequence, Set

from torch import Tensor

from singe_ops._ops.catalog import ELEMENTWISE
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.signature import Rule, Signature, broadcasting, holds_terms

# The sets of arguments in which an op is linear, while the others stand still.
_LINEAR_ARGUMENTS: dict[str, Sequence[set[str]]] = {
    "add": [{"a", "b"}],
    "sub": [{"a", "b"}],
    "mul": [{"a"}, {"b"}],
    "div": [{"a"}],
    "fma": [{"a", "c"}, {"b", "c"}],
    "lerp": [{"a", "b"}],
    "where": [{"a", "b"}],
    "cast": [{"x"}],
    "copy_": [{"src"}],
    "materialize": [{"x"}],
}


def _elementwise(call: Call, results: Sequence[Tensor]) -> Signature:
    def is_linear(operands: Set[int]) -> bool:
        moving = {id(call.operands[index]) for index in operands}
        names = {name for name, value in call.arguments.items() if id(value) in moving}
        rounds = call.arguments.get("rounding_mode") or (
            call.name == "cast" and not holds_terms(call["dtype"], [call["x"].dtype])
        )
        return not rounds and names in _LINEAR_ARGUMENTS.get(call.name, ())

    return broadcasting(call, results, is_linear=is_linear)


RULES: dict[str, Rule] = dict.fromkeys(ELEMENTWISE, _elementwise)
