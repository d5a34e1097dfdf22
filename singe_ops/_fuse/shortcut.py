"""Writes the whole call of one trace as a straight-line Python function.

Finding a trace and running it is a few small loops, which together cost as much as the op. A
shortcut is the same work unrolled for one signature. Its source holds only fixed words and slot
numbers: every value, and so all that a user wrote, reaches it through its globals.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from singe_ops._fuse.host import Step as HostStep
from singe_ops._fuse.host import shape_of
from singe_ops._fuse.settings import settings
from singe_ops._fuse.steps import Step
from singe_ops._fuse.trace import Call, Trace, is_differentiated, start_apart
from singe_ops._ops.overloads import ops

# Takes a call's positional arguments. Returns its result, or MISSED before it has done anything.
Shortcut: TypeAlias = Callable[[tuple[Any, ...]], Any]

MISSED = object()

_REMEMBERED_SHAPES = 64

# Views bring much arithmetic among sizes, which is done once for each combination of shapes.
_SOURCE = """\
@remembered
def from_shapes{parameters}:
    {sized}

def shortcut(args):
    if settings() != {assumed}:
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

_ONLY_UPDATES = """\
touched = {touched}
    if start_apart(touched) and not is_differentiated(touched):
        outputs = fused_in_place({text}, {destinations}, {tensors}, {numbers})
        return assemble({results})
    """

_ANY_TRACE = """\
slots = [*{slots}]
    if trace.updated and trace.aliases(slots):
        return MISSED
    return assemble(trace.run(slots))"""


def no_shortcut(args: tuple[Any, ...]) -> Any:
    return MISSED


def write_shortcut(trace: Trace, signature: tuple[Any, ...], assumed: Hashable) -> Shortcut:
    """For calls that `flatten` gives this `signature`, under the `assumed` settings."""
    writer = _Writer()
    writer.unpack("args", signature)
    names, leaf_count = writer.names, writer.leaf_count
    # A slot is a local if an argument or a step fills it, and otherwise one of these globals.
    names |= {_slot(slot): value for slot, value in enumerate(trace.host.constants, leaf_count)}
    names |= {"assemble": trace.assemble, "trace": trace}
    if not trace.updated and trace.grad_mode is None:
        work = filter(None, (*trace.before, trace.call, *trace.after))
        ending = _ONLY_COMPUTES.format(
            statements="; ".join(map(writer.statement, work)), results=_slots(trace.results)
        )
    else:
        ending = _ANY_TRACE.format(slots=_slots(range(leaf_count + len(trace.host.constants))))
        has_steps = trace.before or trace.after or trace.to_destinations
        if trace.call and not (has_steps or trace.is_buffered) and trace.grad_mode is None:
            ending = writer.update(trace, trace.call) + ending

    first, shapes, sized, last = _by_use_of_shapes(trace.host.steps, leaf_count)
    parameters, results = (_slots(step.target for step in steps) for steps in (shapes, sized))
    source = _SOURCE.format(
        parameters=parameters,
        sized="; ".join([*map(writer.host_statement, sized), f"return {results}"]),
        assumed=writer.name(assumed),
        steps="\n        ".join(
            [
                *writer.lines,
                *map(writer.host_statement, (*first, *shapes)),
                *([f"{results} = from_shapes{parameters}"] if sized else []),
                *map(writer.host_statement, last),
            ]
        ),
        ending=ending,
    )
    exec(compile(source, "<singe_ops.fuse>", "exec"), names)
    shortcut: Shortcut = names.pop("shortcut")  # or it would keep itself alive
    return shortcut


def _by_use_of_shapes(steps: Sequence[HostStep], leaf_count: int) -> list[list[HostStep]]:
    """Those that need no shape, that ask for one, that need only shapes, and the others."""
    groups: list[list[HostStep]] = [[], [], [], []]
    group_of = dict.fromkeys(range(leaf_count), 0)
    for step in steps:
        used = {group_of[slot] for slot in (step.first, step.second) if slot in group_of}
        if used <= {0}:
            group_of[step.target] = int(step.function is shape_of)
        else:
            group_of[step.target] = 2 if used <= {1, 2} else 3
        groups[group_of[step.target]].append(step)
    return groups


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.leaf_count = 0
        self.names: dict[str, Any] = {
            "MISSED": MISSED,
            "Tensor": Tensor,
            "settings": settings,
            "remembered": functools.lru_cache(_REMEMBERED_SHAPES),
            "fused": ops.fused.default._op,  # without the frame of OpOverload.__call__
            "fused_in_place": ops.fused_.default._op,
            "start_apart": start_apart,
            "is_differentiated": is_differentiated,
        }

    def name(self, value: object) -> str:
        name = f"value{len(self.names)}"
        self.names[name] = value
        return name

    def unpack(self, items: str, signature: tuple[Any, ...]) -> None:
        """Writes the lines that put the leaves of `items` in their slots, and check their types."""
        line, variables, name = len(self.lines), [], self.name
        self.lines.append("")
        for entry in signature:
            x = f"item{len(self.lines)}"
            match entry:
                case (torch.dtype() as dtype, rank):
                    x = self._next_leaf()
                    kind = f"isinstance({x}, Tensor)"
                    self._require(f"{kind} and {x}.dtype is {name(dtype)} and {x}.ndim == {rank:d}")
                case (kind, inner):
                    self._require(f"type({x}) is {name(kind)}")
                    self.unpack(x, inner)
                case (kind, keys, inner):
                    self._require(f"type({x}) is {name(kind)} and tuple({x}) == {name(keys)}")
                    self.unpack(f"{x}.values()", inner)
                case type():
                    x = self._next_leaf()
                    self._require(f"type({x}) is {name(entry)}")
                case _:
                    self._require(f"type({x}) is {name(type(entry))} and {x} == {name(entry)}")
            variables.append(x)
        self.lines[line] = f"{_tuple(variables)} = {items}"

    def _next_leaf(self) -> str:
        self.leaf_count += 1
        return _slot(self.leaf_count - 1)

    def _require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return MISSED")

    def host_statement(self, step: HostStep) -> str:
        target, first, second = map(_slot, (step.target, step.first, step.second))
        if step.function is shape_of:
            return f"{target} = {first}.shape"
        return f"{target} = {self.name(step.function)}({first}, {second})"

    def update(self, trace: Trace, call: Call) -> str:
        return _ONLY_UPDATES.format(
            touched=_slots(trace.touched),
            text=self.name(call.text),
            destinations=_slots(trace.destinations),
            tensors=_slots(call.tensors),
            numbers=_slots(call.numbers),
            results=_slots(trace.results),
        )

    def statement(self, step: Step | Call) -> str:
        if isinstance(step, Step):
            return f"{_slot(step.target)} = {self.name(step.function)}{_slots(step.operands)}"
        targets = _slots(step.targets) if step.targets else "outputs"
        operands = f"{_slots(step.tensors)}, {_slots(step.numbers)}"
        return f"{targets} = fused({self.name(step.text)}, {operands})"


def _slot(slot: int) -> str:
    return f"slot{slot}" if slot >= 0 else f"outputs[{slot}]"


def _slots(slots: Iterable[int]) -> str:
    return _tuple(map(_slot, slots))


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
