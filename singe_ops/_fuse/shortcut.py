"""Writes the whole call of one trace as a straight-line Python function.

Finding a trace and running it is a few small loops, which together cost as much as the op. A
shortcut is the same work unrolled for one signature. Its source holds only fixed words and slot
numbers: every value, and so all that a user wrote, reaches it through its globals.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from singe_ops._fuse.settings import settings
from singe_ops._fuse.steps import Step
from singe_ops._fuse.trace import Call, Trace
from singe_ops._ops.overloads import ops

# Takes a call's positional arguments. Returns its result, or MISSED before it has done anything.
Shortcut: TypeAlias = Callable[[tuple[Any, ...]], Any]

MISSED = object()

_SOURCE = """\
def shortcut(args):
    if len(args) != {count}:
        return MISSED
    {arguments} = args
    if not ({guards}):
        return MISSED
    try:
        {steps}
    except Exception:
        return MISSED
    {ending}
"""

_ONLY_COMPUTES = """\
{statements}
    return assemble({results})"""

_ANY_TRACE = """\
slots = [*{slots}]
    if trace.updated and trace.aliases(slots):
        return MISSED
    return assemble(trace.run(slots))"""


def no_shortcut(args: tuple[Any, ...]) -> Any:
    return MISSED


def write_shortcut(trace: Trace, signature: tuple[Any, ...], assumed: Hashable) -> Shortcut:
    """For calls that `flatten` gives this `signature`, under the `assumed` settings."""
    names: dict[str, Any] = {
        "MISSED": MISSED,
        "Tensor": Tensor,
        "settings": settings,
        "fused": ops.fused.default._op,  # without the frame of OpOverload.__call__
        "assemble": trace.assemble,
        "trace": trace,
    }

    def name(value: object) -> str:
        names[f"value{len(names)}"] = value
        return f"value{len(names) - 1}"

    arguments, guards, leaf_count = [], [f"settings() == {name(assumed)}"], 0
    for position, entry in enumerate(signature):
        is_leaf = isinstance(entry, (type, tuple))
        x = _slot(leaf_count) if is_leaf else f"option{position}"
        match entry:
            case (torch.dtype() as dtype, rank):
                guards += [f"isinstance({x}, Tensor)", f"{x}.dtype is {name(dtype)}"]
                guards.append(f"{x}.ndim == {name(rank)}")
            case tuple():  # a container
                return no_shortcut
            case type():
                guards.append(f"type({x}) is {name(entry)}")
            case _:
                guards += [f"type({x}) is {name(type(entry))}", f"{x} == {name(entry)}"]
        arguments.append(x)
        leaf_count += is_leaf

    # A slot is a local if an argument or a step fills it, and otherwise one of these globals.
    names |= {_slot(slot): value for slot, value in enumerate(trace.host.constants, leaf_count)}
    steps = [
        f"{_slot(target)} = {name(function)}({_slot(first)}, {_slot(second)})"
        for target, function, first, second in trace.host.steps
    ]

    def statement(step: Step | Call) -> str:
        if isinstance(step, Step):
            return f"{_slot(step.target)} = {name(step.function)}{_slots(step.operands)}"
        targets = _slots(step.targets) if step.targets else "outputs"
        return (
            f"{targets} = fused({name(step.text)}, {_slots(step.tensors)}, {_slots(step.numbers)})"
        )

    if not trace.updated and trace.grad_mode is None:
        work = filter(None, (*trace.before, trace.call, *trace.after))
        ending = _ONLY_COMPUTES.format(
            statements="; ".join(map(statement, work)), results=_slots(trace.results)
        )
    else:
        ending = _ANY_TRACE.format(slots=_slots(range(leaf_count + len(trace.host.constants))))
    source = _SOURCE.format(
        count=len(arguments),
        arguments=_tuple(arguments),
        guards=" and ".join(guards),
        steps="; ".join(steps) or "pass",
        ending=ending,
    )
    exec(compile(source, "<singe_ops.fuse>", "exec"), names)
    shortcut: Shortcut = names.pop("shortcut")  # or it would keep itself alive
    return shortcut


def _slot(slot: int) -> str:
    return f"slot{slot}" if slot >= 0 else f"outputs[{slot}]"


def _slots(slots: Iterable[int]) -> str:
    return _tuple(map(_slot, slots))


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
