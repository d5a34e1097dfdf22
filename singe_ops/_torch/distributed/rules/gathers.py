"""The gradient of a gather. Ranks that share a table each add up their own terms."""

from collections.abc import Sequence

from torch import Tensor

from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.sharding_rule import (
    Merge,
    RuleMaker,
    ShardingRule,
    labels_of,
    linear_in,
)


def _gather_backward(call: Call, _: Sequence[Tensor]) -> ShardingRule:
    sizes = call["sizes"]
    kept = [None if label == call["dim"] else label for label in labels_of(sizes)]
    summed = {label for label in labels_of(call["terms"].shape) if label and label not in kept}

    def localize(local: Call, _: object) -> Call:
        shard, pairs = local["terms"].shape, zip(kept, sizes, strict=True)
        return local.replace(sizes=[shard[label] if label else size for label, size in pairs])

    merge = Merge(summed, lambda call, share, ranks: share, leaves_terms=True)
    operands = [labels_of(operand.shape) for operand in call.operands]
    return ShardingRule(
        operands, [kept], is_linear=linear_in({0}), merges={0: merge}, localize=localize
    )


RULES: dict[str, RuleMaker] = {"_gather_backward": _gather_backward}
