"""The losses. Ranks can share the tokens of one that is not reduced."""

from collections.abc import Sequence

from torch import Tensor

from singe_ops._ops.catalog import LOSSES
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.sharding_rule import Labels, RuleMaker, ShardingRule, labels_of


def _loss(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    sums_over_tokens = call["reduction"] != "none" or any(call.arguments.get("wanted", ()))
    tokens = [] if sums_over_tokens else labels_of(call["target"].shape)

    def labels(x: Tensor, has_tokens: bool) -> Labels:
        leading = tokens if has_tokens else []
        return [*leading, *[None] * (x.dim() - len(leading))]

    operands = [
        labels(x, name in ("input", "target"))
        for name, x in call.arguments.items()
        if isinstance(x, Tensor)
    ]
    return ShardingRule(operands, [labels(x, x.dim() > 0) for x in results])


RULES: dict[str, RuleMaker] = dict.fromkeys(LOSSES, _loss)
