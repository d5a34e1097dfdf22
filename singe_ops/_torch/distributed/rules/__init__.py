"""The rule of each op, which serves all its overloads."""

from collections.abc import Sequence

from torch import Tensor

from singe_ops._program.lowering import is_program
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.rules import attention, gathers, losses, movement
from singe_ops._torch.distributed.rules.programs import program_rule
from singe_ops._torch.distributed.sharding_rule import ShardingRule

_RULES = attention.RULES | gathers.RULES | losses.RULES | movement.RULES


def rule_of(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    if call.name == "sample":
        raise NotImplementedError(
            "singe::sample: expected a plain tensor, since each rank would draw other tokens from "
            "a DTensor; pass its full_tensor() or its to_local()"
        )
    if is_program(call.op):
        return program_rule(call, results)
    return _RULES.get(call.name, _on_whole_tensors)(call, results)


def _on_whole_tensors(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    """Right for any op."""
    return ShardingRule(
        [[None] * x.dim() for x in call.operands], [[None] * x.dim() for x in results]
    )
