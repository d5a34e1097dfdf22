"""Ops that move elements shard along the dims that they leave as they are."""

from collections.abc import Sequence

from torch import Tensor

from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.cuts import Label
from singe_ops._torch.distributed.sharding_rule import (
    Condition,
    RuleMaker,
    ShardingRule,
    all_equal,
    broadcasting,
    label_of,
    labels_of,
    linear_in,
    never,
    none_empty,
)

_LINEAR = linear_in({0})


def _copy(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    return broadcasting(call, results, is_linear=_LINEAR)


def _concat(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    rank = results[0].dim()
    # Of 1-D empty tensors alone, `dim` may be anything.
    joined = label_of(call["dim"], rank) if rank > 1 else -1
    is_linear = linear_in(set(range(len(call.operands))))
    return broadcasting(call, results, conditions={joined: never}, is_linear=is_linear)


def _repeat_kv(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    # The repeats of uneven shards do not end where the result's shards do.
    return broadcasting(call, results, conditions={-3: all_equal}, is_linear=_LINEAR)


def _permute(call: Call, _: Sequence[Tensor]) -> ShardingRule:
    labels = labels_of(call["x"].shape)
    return ShardingRule([labels], [[labels[dim] for dim in call["dims"]]], is_linear=_LINEAR)


def _transpose(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    dims, first, second = list(range(call["x"].dim())), call["dim0"], call["dim1"]
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(call.replace(dims=dims), results)


def _slice(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    shape, sizes = call["x"].shape, call["sizes"]
    cropped = [dim for dim in range(-len(shape), 0) if sizes[dim] != shape[dim]]

    def localize(local: Call, _: object) -> Call:
        shard = enumerate(local["x"].shape, -len(shape))
        return local.replace(sizes=[sizes[dim] if dim in cropped else size for dim, size in shard])

    conditions = dict.fromkeys(cropped, never)
    return broadcasting(call, results, conditions=conditions, is_linear=_LINEAR, localize=localize)


def _pad(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    conditions: dict[Label, Condition] = {}
    for index, amounts in enumerate(zip(call["pad"][::2], call["pad"][1::2], strict=True)):
        if amounts != (0, 0):
            conditions[-1 - index] = never
        elif call["mode"] != "constant":
            conditions[-1 - index] = none_empty
    is_linear = never if call.arguments.get("value") else _LINEAR
    return broadcasting(call, results, conditions=conditions, is_linear=is_linear)


def _pack_downsample_2d(call: Call, results: Sequence[Tensor]) -> ShardingRule:
    def holds_whole_packs(rows: Sequence[int]) -> bool:
        return all_equal(rows) and rows[0] % call["factor"] == 0

    conditions = {-2: holds_whole_packs, -1: never}
    return broadcasting(call, results, conditions=conditions, is_linear=_LINEAR)


RULES: dict[str, RuleMaker] = {
    "copy_": _copy,
    "materialize": _copy,
    "concat": _concat,
    "repeat_kv": _repeat_kv,
    "permute": _permute,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "_pad_backward": _pad,
    "pack_downsample_2d": _pack_downsample_2d,
}
