"""A call's sharding rule: the ways in which ranks can share its work.

As in einsum, dims that correspond have one label. A rank that holds the same part of every operand
along a label can compute that part of every result. It needs the whole of a dim without a label.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

import torch
from torch import Tensor

from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.cuts import Label
from singe_ops._torch.distributed.ranks import Ranks

Labels: TypeAlias = Sequence[Label | None]

# Whether a label may be sharded into parts of these lengths.
Condition: TypeAlias = Callable[[Sequence[int]], bool]
# Whether every result is linear in the operands at these indices, taken together.
Linearity: TypeAlias = Callable[[Set[int]], bool]


@dataclasses.dataclass(frozen=True)
class Merge:
    """How a result comes about when labels that it reduces are sharded."""

    labels: Set[Label]
    finish: Callable[[Call, Tensor, Ranks], Tensor]  # takes the call on shards, and its result
    leaves_terms: bool  # `finish` gives a term of a sum over the ranks, and not the result


def always(_: object) -> bool:
    return True


def never(_: object) -> bool:
    return False


def none_empty(lengths: Sequence[int]) -> bool:
    return all(length > 0 for length in lengths)


def all_equal(lengths: Sequence[int]) -> bool:
    return all(length == lengths[0] for length in lengths)


def linear_in(*groups: Set[int]) -> Linearity:
    return lambda operands: operands in groups


def holds_terms(dtype: torch.dtype, terms: Iterable[torch.dtype]) -> bool:
    """Whether a sum's terms may be converted one by one. They may cancel, so none may round."""
    return dtype.is_floating_point and all(
        term == dtype or (term.is_floating_point and term.itemsize < dtype.itemsize)
        for term in terms
    )


@dataclasses.dataclass(frozen=True)
class ShardingRule:
    operands: Sequence[Labels]
    results: Sequence[Labels]
    conditions: Mapping[Label, Condition] = dataclasses.field(default_factory=dict)
    is_linear: Linearity = never
    merges: Mapping[int, Merge] = dataclasses.field(default_factory=dict)  # by index of result
    # The elements that `localize` has to merge among the ranks, if a label is sharded.
    merged_inside: Mapping[Label, int] = dataclasses.field(default_factory=dict)
    # Adapts the arguments that speak of whole tensors, in a call that is already on shards.
    localize: Callable[[Call, Ranks], Call] = lambda call, _: call


# It is given a valid call on meta tensors, and the results of that call.
RuleMaker: TypeAlias = Callable[[Call, Sequence[Tensor]], ShardingRule]


def labels_of(shape: Sequence[int]) -> list[Label | None]:
    """Labels for broadcasting: each dim's negative index, and none where the size is 1."""
    return [None if size == 1 else dim for dim, size in enumerate(shape, -len(shape))]


def label_of(dim: int, rank: int) -> Label:
    return dim - rank if dim >= 0 else dim


def broadcasting(call: Call, results: Sequence[Tensor], **changes: Any) -> ShardingRule:
    """The rule of a call whose tensors all line up from the last dim, but for `changes`."""
    operands = [labels_of(operand.shape) for operand in call.operands]
    rule = ShardingRule(operands, [labels_of(result.shape) for result in results])
    return dataclasses.replace(rule, **changes)
