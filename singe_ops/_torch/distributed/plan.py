"""Plans a call from the specs of its tensors, and keeps the plan for calls like it."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from singe_ops._torch.distributed import internals
from singe_ops._torch.distributed.call import Call
from singe_ops._torch.distributed.internals import Spec
from singe_ops._torch.distributed.placement import Choice, Problem, choose
from singe_ops._torch.distributed.rules import rule_of
from singe_ops._torch.distributed.sharding_rule import ShardingRule

_MAX_PLANS = 4096


@dataclasses.dataclass(frozen=True)
class Plan:
    rule: ShardingRule
    choice: Choice
    operands: Sequence[Spec]  # as the local call needs them
    results: Sequence[Spec]  # as it leaves them, once they are merged


_plans: dict[Hashable, Plan] = {}


def plan_for(call: Call, operands: Sequence[Spec], destinations: Sequence[Spec]) -> Plan:
    if internals.is_tracing():  # sizes may be symbols, which have no hash
        return _make_plan(call, operands, destinations)
    options = map(_key_of, call.arguments.values())
    key = (call.op, torch.get_default_dtype(), *operands, *destinations, *options)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _make_plan(call, operands, destinations)
    return plan


def _key_of(argument: Any) -> Hashable:
    if isinstance(argument, list):
        return tuple(map(_key_of, argument))
    # 1, 1.0 and True are equal, but promote differently.
    return "tensor" if isinstance(argument, Tensor) else (type(argument).__name__, argument)


@internals.untraced()
def _make_plan(call: Call, operands: Sequence[Spec], destinations: Sequence[Spec]) -> Plan:
    mesh = operands[0].mesh
    if other := next((s.mesh for s in (*operands, *destinations) if s.mesh != mesh), None):
        raise ValueError(f"singe::{call.name}: expected one mesh, but got {mesh} and {other}")
    # On meta tensors of the whole shapes, the op raises the same errors on every rank.
    whole = call.with_tensors(map(_meta, operands), map(_meta, destinations))
    results = whole.run()
    for destination, result in zip(destinations, results, strict=False):
        if destination.shape != result.shape:
            raise RuntimeError(
                f"singe::{call.name}: expected out of shape {list(result.shape)}, since a DTensor "
                f"cannot be resized, but got {list(destination.shape)}"
            )
    specs = [internals.spec_like(result, mesh, [Replicate()] * mesh.ndim) for result in results]
    rule = rule_of(whole, results)
    choice = choose(Problem(rule, operands, destinations, specs))
    return Plan(
        rule,
        choice,
        operands=list(map(internals.placed, operands, choice.operands)),
        results=list(map(internals.placed, specs, choice.results)),
    )


def _meta(spec: Spec) -> Tensor:
    dtype = internals.dtype_of(spec)
    return torch.empty_strided(spec.shape, spec.stride, dtype=dtype, device="meta")
