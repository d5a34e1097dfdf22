"""The ops of an attention layer. Their heads are `[batch, heads, tokens, channels]`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from singe_ops._ops.overloads import ops
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.ranks import Ranks
from singe_ops._torch.distributed.sharding_rule import (
    Labels,
    RuleMaker,
    ShardingRule,
    labels_of,
    linear_in,
    never,
    none_empty,
)

_BATCH, _HEADS, _TOKENS, _CHANNELS = range(-4, 0)


def _batch_label(table: Tensor, rank: int) -> Labels:
    """For the batch dim that a table has if it is of this rank."""
    return [None if table.shape[0] == 1 else _BATCH] if table.dim() == rank else []


def _rope(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    heads = [labels_of(result.shape) for result in results]
    table = [*_batch_label(call["cos"], 3), heads[0][_TOKENS], None]
    return ShardingRule([*heads, table, table], heads, {_CHANNELS: never}, linear_in({0, 1}))


def _kv_append(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    caches = [labels_of(cache.shape) for cache in results]
    entries = [[batch, heads, None, channels] for batch, heads, _, channels in caches]
    operands: list[Labels] = [*caches, *entries]
    if "positions" in call.arguments:
        operands.append([*_batch_label(call["positions"], 2), None])
    capacity, v_capacity = (cache.shape[_TOKENS] for cache in results)
    fits_positions = "positions" in call.arguments or call["k"].shape[2] == call["v"].shape[2]

    def localize(local: Call, ranks: Ranks) -> Call:
        if _TOKENS not in ranks.cuts:
            return local
        arguments, keys = dict(local.arguments), local["k"]
        if "start" in arguments:
            steps = torch.arange(keys.shape[_TOKENS], device=keys.device)
            arguments["positions"] = steps + arguments.pop("start")
        # Other ranks' tokens are skipped. One that is past all the ranks' parts still fails.
        positions, own = arguments["positions"], ranks.cuts[_TOKENS].own(capacity)
        end = own.start + own.length
        is_foreign = (positions < own.start) | ((end <= positions) & (positions < capacity))
        arguments["positions"] = torch.where(is_foreign, -1, positions - own.start)
        return Call(ops.kv_append.Tensor, arguments)

    conditions = {_TOKENS: none_empty if fits_positions and capacity == v_capacity else never}
    return ShardingRule(operands, caches, conditions, localize=localize)


RULES: dict[str, RuleMaker] = {
    "rope": _rope,
    "_rope_like": _rope,
    "kv_append": _kv_append,
}
