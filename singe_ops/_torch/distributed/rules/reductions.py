"""Reductions shard along any dim, the reduced ones included."""

from collections.abc import Sequence

from torch import Tensor

from singe_ops._ops.catalog import REDUCTIONS, reduced_dims
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.merges import Reduction
from singe_ops._torch.distributed.signature import Rule, Signature, labels_of, linear_in, never


def _reduction(call: Call, results: Sequence[Tensor]) -> Signature:
    shape, dims = call["x"].shape, reduced_dims(call.name, call["dim"])
    order = call.arguments.get("ord")
    reduction = Reduction(call.name, shape, dims, call["keepdim"], results[0].dtype, order)
    return Signature(
        operands=[labels_of(shape)],
        results=[reduction.result_labels()],
        conditions=reduction.conditions(),
        is_linear=linear_in({0}) if reduction.is_linear else never,
        merges={0: reduction.merge()},
    )


RULES: dict[str, Rule] = dict.fromkeys(REDUCTIONS, _reduction)
