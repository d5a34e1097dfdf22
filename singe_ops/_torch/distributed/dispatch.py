"""Runs a call on DTensors: plans it, moves the operands, runs the op on shards, and merges."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Partial, Replicate

from singe_ops._torch.distributed import internals
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.internals import Spec, local_of, redistribute
from singe_ops._torch.distributed.plan import Plan, plan_for

# What the other ranks hold while the first holds a partial tensor's whole value. With the other
# reductions, every rank can hold the value.
_IDENTITIES = {"sum": 0, "product": 1}


def dispatch(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    call = Call.bind(op, args, kwargs)
    mesh = next(x.device_mesh for x in call.operands + call.destinations if isinstance(x, DTensor))
    operands = [internals.spec_of(tensor, op, mesh) for tensor in call.operands]
    destinations = [internals.spec_of(tensor, op, mesh) for tensor in call.destinations]
    plan = plan_for(call, operands, destinations)

    written = len(destinations)
    if mesh.get_coordinate() is None:  # as with torch's ops, a rank outside holds empty tensors
        model = local_of(call.operands[0])
        results = [model.new_empty(0, dtype=internals.dtype_of(spec)) for spec in plan.results]
    else:
        shards = call.with_tensors(
            _moved(call.operands, operands, plan.operands),
            map(_place_to_write, call.destinations, destinations, plan.results),
        )
        results = _compute(plan, shards)
        for store in zip(call.destinations, destinations, results, plan.results, strict=False):
            _store(*store)
    new = map(internals.wrap, results[written:], plan.results[written:])
    return call.returned([*call.destinations, *new])


def _moved(
    tensors: Sequence[Tensor], sources: Sequence[Spec], targets: Sequence[Spec]
) -> list[Tensor]:
    """A tensor that is given twice is moved once."""
    keys = [(id(x), target.placements) for x, target in zip(tensors, targets, strict=True)]
    moved = {}
    for key, tensor, source, target in zip(keys, tensors, sources, targets, strict=True):
        if key not in moved:
            moved[key] = redistribute(local_of(tensor), source, target)
    return [moved[key] for key in keys]


def _place_to_write(destination: Tensor, spec: Spec, result: Spec) -> Tensor:
    local = local_of(destination)
    if internals.lie_alike(spec, result):
        return local
    return local.new_empty(internals.local_shape(result))


def _compute(plan: Plan, shards: Call) -> list[Tensor]:
    ranks = plan.choice.ranks
    results = plan.rule.localize(shards, ranks).run()
    for index, merge in plan.rule.merges.items():
        if ranks.split(merge.labels):
            results[index] = merge.finish(shards, results[index], ranks)
    return results


def _store(destination: Tensor, spec: Spec, result: Tensor, result_spec: Spec) -> None:
    """A destination keeps its placements, on which its views rely."""
    local = local_of(destination)
    if result is local:
        return
    # DTensor would make terms by dividing, which rounds.
    to_split = {
        dim: placement
        for dim, placement in enumerate(spec.placements)
        if isinstance(placement, Partial) and placement != result_spec.placements[dim]
    }
    placements = [Replicate() if dim in to_split else p for dim, p in enumerate(spec.placements)]
    target = internals.placed(spec, placements) if to_split else spec
    local.copy_(redistribute(result, result_spec, target))
    for dim, placement in to_split.items():
        if placement.reduce_op in _IDENTITIES and spec.mesh.get_local_rank(dim) > 0:
            local.fill_(_IDENTITIES[placement.reduce_op])
