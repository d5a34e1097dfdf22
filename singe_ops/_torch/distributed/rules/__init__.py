"""The rule of each op, which serves all its overloads."""

from collections.abc import Sequence

from torch import Tensor

from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.rules import attention, elementwise, fused, movement, reductions
from singe_ops._torch.distributed.signature import Signature

_RULES = attention.RULES | elementwise.RULES | fused.RULES | movement.RULES | reductions.RULES


def signature_of(call: Call, results: Sequence[Tensor]) -> Signature:
    return _RULES.get(call.name, _on_whole_tensors)(call, results)


def _on_whole_tensors(call: Call, results: Sequence[Tensor]) -> Signature:
    """Right for any op."""
    return Signature([[None] * x.dim() for x in call.operands], [[None] * x.dim() for x in results])
