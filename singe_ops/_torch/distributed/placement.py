"""Chooses the placements to compute in: those that send the fewest elements between ranks."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from singe_ops._torch.distributed.cuts import Cuts, Label
from singe_ops._torch.distributed.internals import Spec, StridedShard, dtype_of
from singe_ops._torch.distributed.ranks import Ranks
from singe_ops._torch.distributed.sharding_rule import Labels, ShardingRule, holds_terms

Placements: TypeAlias = tuple[Placement, ...]


@dataclasses.dataclass(frozen=True)
class Problem:
    rule: ShardingRule
    operands: Sequence[Spec]
    destinations: Sequence[Spec]  # the first results
    results: Sequence[Spec]  # for their shapes and dtypes


@dataclasses.dataclass(frozen=True)
class Choice:
    operands: Sequence[Placements]
    results: Sequence[Placements]  # once they are merged
    ranks: Ranks


@dataclasses.dataclass(frozen=True)
class _Option:
    """A way to use one mesh dim."""

    operands: Sequence[Placement]
    results: Sequence[Placement]
    label: Label | None = None


def choose(problem: Problem) -> Choice:
    choice = _choose(problem, allows_strided=True)
    # A strided shard means something only beside the other placements that it came with.
    for spec, wanted in zip(problem.operands, choice.operands, strict=True):
        if wanted != spec.placements and any(isinstance(p, StridedShard) for p in wanted):
            return _choose(problem, allows_strided=False)
    return choice


def _choose(problem: Problem, allows_strided: bool) -> Choice:
    mesh = problem.operands[0].mesh
    options: list[_Option] = []
    cuts: dict[Label, Cuts] = {}
    for mesh_dim, rank in enumerate(mesh.get_coordinate() or [0] * mesh.ndim):
        candidates, further = [], {}
        for label, shard in _present_shards(problem, mesh_dim):
            further[label] = cuts.get(label, Cuts()).then(mesh.size(mesh_dim), rank)
            if isinstance(shard, StridedShard):  # `Cuts` does not describe it
                is_allowed = allows_strided and label not in problem.rule.conditions
            else:
                is_allowed = _meets_condition(problem, label, further[label])
            if is_allowed:
                candidates.append(_sharding(problem.rule, label, shard))
        candidates += _keeping_terms(problem, mesh_dim)
        candidates.append(
            _Option([Replicate()] * len(problem.operands), [Replicate()] * len(problem.results))
        )
        costs = [_cost(problem, mesh_dim, option) for option in candidates]
        options.append(best := candidates[min(range(len(costs)), key=costs.__getitem__)])
        if best.label is not None:
            cuts[best.label] = further[best.label]
    return Choice(
        operands=list(zip(*(option.operands for option in options), strict=True)),
        results=list(zip(*(option.results for option in options), strict=True)),
        ranks=Ranks(mesh, [option.label for option in options], cuts),
    )


def _present_shards(
    problem: Problem, mesh_dim: int
) -> Iterator[tuple[Label, Shard | StridedShard]]:
    """The labels along which some tensor is sharded already."""
    specs = [*problem.operands, *problem.destinations]
    all_labels = [*problem.rule.operands, *problem.rule.results]
    for spec, labels in zip(specs, all_labels, strict=False):
        shard = spec.placements[mesh_dim]
        if isinstance(shard, Shard | StridedShard) and (label := labels[shard.dim]) is not None:
            yield label, shard


def _meets_condition(problem: Problem, label: Label, cuts: Cuts) -> bool:
    condition = problem.rule.conditions.get(label)
    if condition is None:
        return True
    operands = zip(problem.operands, problem.rule.operands, strict=True)
    sizes = [spec.shape[labels.index(label)] for spec, labels in operands if label in labels]
    return bool(sizes) and all(condition(cuts.lengths(size)) for size in sizes)


def _sharding(rule: ShardingRule, label: Label, like: Shard | StridedShard) -> _Option:
    def placed(labels: Labels) -> Placement:
        if label not in labels:
            return Replicate()
        if isinstance(like, StridedShard):
            return StridedShard(labels.index(label), split_factor=like.split_factor)
        return Shard(labels.index(label))

    results = [placed(labels) for labels in rule.results]
    for index, merge in rule.merges.items():
        if label in merge.labels and merge.leaves_terms:
            results[index] = Partial()
    return _Option([placed(labels) for labels in rule.operands], results, label)


def _keeping_terms(problem: Problem, mesh_dim: int) -> list[_Option]:
    """Where the op is linear, it can run on each rank's term of a sum."""
    terms = {
        index: dtype_of(spec)
        for index, spec in enumerate(problem.operands)
        if _is_plain_sum(spec.placements[mesh_dim])
    }
    if not (
        terms
        and all(holds_terms(dtype_of(result), terms.values()) for result in problem.results)
        and problem.rule.is_linear(terms.keys())
    ):
        return []
    operands = [Partial() if i in terms else Replicate() for i in range(len(problem.operands))]
    return [_Option(operands, [Partial()] * len(problem.results))]


def _is_plain_sum(placement: Placement) -> bool:
    """Subclasses of `Partial` call themselves sums too."""
    return type(placement) is Partial and placement.reduce_op == "sum"


def _cost(problem: Problem, mesh_dim: int, option: _Option) -> int:
    """Counts the sum that a partial result still needs, so a small tensor is summed first."""
    moves = [
        (spec, spec.placements[mesh_dim], wanted)
        for spec, wanted in zip(problem.operands, option.operands, strict=True)
    ]
    for index, (spec, placement) in enumerate(zip(problem.results, option.results, strict=True)):
        merge = problem.rule.merges.get(index)
        if merge and option.label in merge.labels:
            moves.append((spec, Shard(0), Replicate()))
        elif index < len(problem.destinations):
            moves.append((spec, placement, problem.destinations[index].placements[mesh_dim]))
        elif placement.is_partial():
            moves.append((spec, placement, Replicate()))
    inside = 0 if option.label is None else problem.rule.merged_inside.get(option.label, 0)
    return inside * _traffic(Shard(0), Replicate()) + sum(
        math.prod(spec.shape) * _traffic(source, target) for spec, source, target in moves
    )


def _traffic(source: Placement, target: Placement) -> int:
    """Of a collective, for each element, where an all-to-all has 1."""
    if source == target or source.is_replicate():
        return 0
    if source.is_partial():
        return 2 if target.is_shard() else 4
    return 1 if target.is_shard() else 2
