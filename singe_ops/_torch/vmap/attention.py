"""The batching rules of the ops that take tensors of fixed ranks."""

import torch
from torch import Tensor

from singe_ops._ops.movement import copy_
from singe_ops._torch.vmap.call import Call

# The dims of `[B, H, S, D]` that the batch can become a part of.
_SEQUENCES, _HEADS = 0, 1


def rope(call: Call) -> tuple[Tensor, ...]:
    heads, tables = [call["q"], call["k"]], [call["cos"], call["sin"]]
    dim = _dim_to_join(call, heads, tables)
    joins = [dim == _SEQUENCES or call.is_batched(x) for x in heads]
    q, k = (
        _joined(call.stacked(x), dim) if join else x for x, join in zip(heads, joins, strict=True)
    )
    if dim == _SEQUENCES:
        tables = _by_sequence(call, tables, heads[0].shape[0], rank=3)
    results = call.op(**call.arguments | {"q": q, "k": k, "cos": tables[0], "sin": tables[1]})
    return tuple(
        call.batched(_parted(result, dim, call.size, x), x.shape) if join else result
        for result, x, join in zip(results, heads, joins, strict=True)
    )


def kv_append(call: Call) -> None:
    arguments = dict(call.arguments)
    positions = [call["positions"]] if "positions" in arguments else []
    dim = _dim_to_join(call, [call["k_cache"], call["v_cache"]], positions)
    copied = []
    for name in ("k", "v"):
        cache = call[f"{name}_cache"]
        if call.is_batched(cache, call[name], positions):
            stack = call.destination(cache)
            arguments[name] = _joined(call.stacked(call[name]), dim)
            joined = arguments[f"{name}_cache"] = _joined(stack, dim)
            if not _joins_as_a_view(stack, dim):
                copied.append((stack, _parted(joined, dim, call.size, cache)))
    if positions and dim == _SEQUENCES:
        (arguments["positions"],) = _by_sequence(call, positions, call["k"].shape[0], rank=2)
    call.op(**arguments)
    for stack, copy in copied:
        copy_(stack, copy)


def _dim_to_join(call: Call, pair: list[Tensor], tables: list[Tensor]) -> int:
    """The two of a pair have the same sequences, but one alone may have more heads."""
    return _SEQUENCES if call.is_batched(tables) or all(map(call.is_batched, pair)) else _HEADS


def _joined(stack: Tensor, dim: int) -> Tensor:
    return stack.movedim(0, dim).flatten(dim, dim + 1)


def _parted(joined: Tensor, dim: int, count: int, sample: Tensor) -> Tensor:
    return torch.unflatten(joined, dim, (count, sample.shape[dim])).movedim(dim, 0)


def _joins_as_a_view(stack: Tensor, dim: int) -> bool:
    count, size = stack.shape[0], stack.shape[1 + dim]
    return count == 1 or size == 1 or stack.stride(0) == size * stack.stride(1 + dim)


def _by_sequence(call: Call, tables: list[Tensor], sequences: int, rank: int) -> list[Tensor]:
    """Tables of `rank` dims with a row for each sequence of each sample, unless all share one."""
    if not call.is_batched(tables) and (tables[0].dim() < rank or tables[0].shape[0] == 1):
        return tables
    stacks = (call.stacked(table, rank) for table in tables)
    return [stack.expand(-1, sequences, *stack.shape[2:]).flatten(0, 1) for stack in stacks]
