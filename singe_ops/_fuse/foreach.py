"""Calls a fused function on each position of some lists, in one op if the calls allow that.

Positions whose items have the same signature form a *group*, for which one trace is selected. Its
slots then hold one value for all of the group, or else a *column* with one for each position.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting

from singe_ops._fuse.aliases import PLAIN_TYPES
from singe_ops._fuse.arguments import flatten
from singe_ops._fuse.host import HostProgram
from singe_ops._fuse.trace import Trace
from singe_ops._fuse.traces import Traces
from singe_ops._fuse.tracing import activity

_foreach: Callable[..., list[Tensor] | None] = torch.ops._singe.foreach.default._op
_any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
_tensor_signature = operator.attrgetter("dtype", "ndim")

_LEAF_TYPES = PLAIN_TYPES | {int, float}


def foreach_of(fused: Callable[..., Any], traces: Traces) -> Callable[..., Any]:
    def foreach(*args: Any, **kwargs: Any) -> Any:
        """Calls the function on the first items of its `list` arguments, the second, and so on.

        The other arguments are shared. Each result becomes a list.
        """
        lengths = [len(value) for value in (*args, *kwargs.values()) if isinstance(value, list)]
        if not lengths or min(lengths) != max(lengths):
            raise ValueError(
                "singe_ops.fuse: expected foreach to get one or more lists, all of one length, "
                f"but got lists of lengths {lengths}"
            )
        if not lengths[0]:
            return []
        results = None if _is_observed() else _all_at_once(traces, args, kwargs, lengths[0])
        if results is None:
            calls = [_call_at(position, args, kwargs) for position in range(lengths[0])]
            results = [fused(*own_args, **own_kwargs) for own_args, own_kwargs in calls]
        return None if all(result is None for result in results) else _as_lists(results)

    # Dynamo counts recompilations by code object.
    foreach.__code__ = foreach.__code__.replace()
    return foreach


def _is_observed() -> bool:
    """Whether a compiler, a transform or a mode has to see each call."""
    return bool(
        is_dynamo_compiling()
        or activity.is_tracing
        or is_exporting()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
    )


def _call_at(
    position: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def item_of(value: Any) -> Any:
        return value[position] if isinstance(value, list) else value

    return tuple(map(item_of, args)), {name: item_of(value) for name, value in kwargs.items()}


def _as_lists(results: Sequence[Any]) -> Any:
    """One result whose leaves are lists, from results that have the same structure."""
    first = results[0]
    if isinstance(first, (dict, tuple, list)) and any(
        type(one) is not type(first) or len(one) != len(first) for one in results
    ):
        raise ValueError("singe_ops.fuse: expected the calls of foreach to return one structure")
    if isinstance(first, dict):
        return type(first)((key, _as_lists([one[key] for one in results])) for key in first)
    if not isinstance(first, (tuple, list)):
        return list(results)
    items = [_as_lists(parts) for parts in zip(*results, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


class _Group(NamedTuple):
    positions: list[int]
    trace: Trace
    slots: list[Any]  # of its first position
    columns: dict[int, Sequence[Any]]  # by slot

    def column(self, slot: int) -> Sequence[Any]:
        return self.columns.get(slot) or [self.slots[slot]] * len(self.positions)


def _all_at_once(
    traces: Traces, args: tuple[Any, ...], kwargs: dict[str, Any], length: int
) -> list[Any] | None:
    """The result of each call. None, with nothing done, if they have to go one by one."""
    pending = _by_signature(value for value in (*args, *kwargs.values()) if isinstance(value, list))
    groups: list[_Group] = []
    operands = _Operands()
    while pending:
        group, misfits = _select(traces, args, kwargs, pending.pop(0))
        if not operands.add(group):
            return None
        groups.append(group)
        pending += [misfits] if misfits else []
    outputs = _foreach(operands.groups, operands.tensors, operands.numbers)
    if outputs is None:
        return None

    results: list[Any] = [None] * length
    start = 0
    for group, (_, count, destinations, _, _) in zip(groups, operands.groups, strict=True):
        trace = group.trace
        assert trace.call
        each = len(trace.call.program.outputs) - destinations
        own, start = outputs[start : start + count * each], start + count * each
        columns = [own[each + i :: each] if i < 0 else group.column(i) for i in trace.results]
        rows = zip(*columns, strict=True) if columns else [()] * count
        for position, leaves in zip(group.positions, rows, strict=True):
            results[position] = trace.assemble(leaves)
    return results


def _by_signature(lists: Iterable[list[Any]]) -> list[list[int]]:
    """Positions at which each list has tensors or numbers of one kind, or else the same object."""

    def signature(item: Any) -> object:
        if type(item) in PLAIN_TYPES:
            return _tensor_signature(item)
        return type(item) if type(item) in _LEAF_TYPES else id(item)

    columns = (
        map(_tensor_signature if PLAIN_TYPES.issuperset(map(type, items)) else signature, items)
        for items in lists
    )
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(zip(*columns, strict=True)):
        groups.setdefault(key, []).append(position)
    return list(groups.values())


def _select(
    traces: Traces, args: tuple[Any, ...], kwargs: dict[str, Any], positions: list[int]
) -> tuple[_Group, list[int]]:
    """Those of `positions` that the trace of the first one fits, and the others."""
    trace, slots = traces.select(*_call_at(positions[0], args, kwargs))
    columns: dict[int, Sequence[Any]] = {}
    leaves: list[Any] = []
    for value in (*args, *kwargs.values()):
        item = value[positions[0]] if isinstance(value, list) else value
        if isinstance(value, list) and type(item) in _LEAF_TYPES:
            columns[len(leaves)] = [value[position] for position in positions]
        flatten([item], leaves)

    varying, steps = set(columns), []
    for step in trace.host.steps:
        if step.first in varying or step.second in varying:
            varying.add(step.target)
            steps.append(step)
    if not steps:
        return _Group(positions, trace, slots, columns), []

    host, own = HostProgram([], tuple(steps)), list(slots)
    rows: dict[int, list[Any]] = {}
    for position, *items in zip(positions, *columns.values(), strict=True):
        for slot, item in zip(columns, items, strict=True):
            own[slot] = item
        if (row := host.run(own)) is not None:
            rows[position] = row
    columns = {slot: [row[slot] for row in rows.values()] for slot in varying}
    misfits = [position for position in positions if position not in rows]
    return _Group(list(rows), trace, slots, columns), misfits


class _Operands:
    """The arguments of the op, which csrc/ops/foreach.cpp describes."""

    def __init__(self) -> None:
        self.groups: list[tuple[str, int, int, list[int], list[int]]] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []

    def add(self, group: _Group) -> bool:
        """False if the op cannot make the group's calls."""
        trace, call = group.trace, group.trace.call
        has_steps = trace.before or trace.after or trace.to_destinations or trace.is_buffered
        if call is None or has_steps or (trace.updated and trace.aliases(group.slots)):
            return False
        known = len(self.tensors)
        starts: dict[int, int] = {}
        tensors = (*trace.destinations, *call.tensors)
        for slots, pool in ((tensors, self.tensors), (call.numbers, self.numbers)):
            for slot in dict.fromkeys(slots):
                starts[slot] = len(pool)
                pool.extend(group.columns.get(slot) or [group.slots[slot]])
        new = self.tensors[known:]
        records = torch.is_grad_enabled() if trace.grad_mode is None else trace.grad_mode
        if not PLAIN_TYPES.issuperset(map(type, new)) or (records and _any_requires_grad(*new)):
            return False
        slots = (*tensors, *call.numbers)
        places = [starts[slot] for slot in slots], [int(slot in group.columns) for slot in slots]
        self.groups.append((call.text, len(group.positions), len(trace.destinations), *places))
        return True
