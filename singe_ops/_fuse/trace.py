"""A finished trace, and how a call runs on it."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from singe_ops._fuse.aliases import PLAIN_TYPES, Aliases, find_aliases
from singe_ops._fuse.arguments import Layout, assembler
from singe_ops._fuse.errors import refuse
from singe_ops._fuse.host import HostProgram
from singe_ops._fuse.steps import Step
from singe_ops._ops.overloads import ops
from singe_ops._program.graph import Program
from singe_ops._program.text import write
from singe_ops._unobserved import restoring

_fused: Callable[..., list[Tensor]] = ops.fused.default._op
_fused_in_place: Callable[..., list[Tensor]] = ops.fused_.default._op
_address_of = Tensor.data_ptr
_any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad


@dataclasses.dataclass(eq=False)
class Call:
    """One call of `singe::fused`."""

    program: Program
    operands: tuple[int, ...]  # the slots of the program's inputs, which are its first nodes
    targets: tuple[int, ...]  # the slots of its outputs, unless it is a trace's last call

    def __post_init__(self) -> None:
        self.text = write(self.program)
        pairs = list(zip(self.program.nodes, self.operands, strict=False))
        self.tensors = tuple(slot for node, slot in pairs if node.takes_tensor)
        self.numbers = tuple(slot for node, slot in pairs if node.takes_number)
        self.get_tensors = _getter(self.tensors)
        self.get_numbers = _getter(self.numbers)

    def outputs(self, slots: list[Any]) -> list[Tensor]:
        return _fused(self.text, self.get_tensors(slots), self.get_numbers(slots))

    def run(self, slots: list[Any]) -> None:
        for target, output in zip(self.targets, self.outputs(slots), strict=True):
            slots[target] = output


@dataclasses.dataclass(eq=False)
class Trace:
    host: HostProgram
    before: tuple[Step | Call, ...]
    call: Call | None  # the last one; its outputs are appended to the slots
    after: tuple[Step, ...]
    touched: tuple[int, ...]  # the slots of the tensors that the function is given and uses
    updated: tuple[int, ...]  # those of them that it changes
    to_destinations: tuple[Step, ...]
    destinations: tuple[int, ...]  # where the last call's first outputs go: `updated`, or views
    is_buffered: bool  # whether the last call may read what it writes, in another order
    results: tuple[int, ...]  # slots; those of the last call's outputs count from the end
    layout: Layout
    constants: frozenset[str]
    grad_mode: bool | None  # if the function sets another than its caller's

    def __post_init__(self) -> None:
        self.assemble = assembler(self.layout)
        self._has_steps = bool(self.before or self.after or self.to_destinations)
        self._get_touched = _getter(self.touched)
        self._get_destinations = _getter(self.destinations)
        self._get_results = _getter(self.results)

    def run(self, slots: list[Any]) -> Sequence[Any]:
        """Returns the leaves of the function's result."""
        if self.grad_mode is not None and self.grad_mode != torch.is_grad_enabled():
            return self._run_in_grad_mode(slots, self.grad_mode)
        call = self.call
        if not (call and self.updated):
            for step in self.before:
                step.run(slots)
            if call:
                slots += _fused(call.text, call.get_tensors(slots), call.get_numbers(slots))
        elif is_differentiated(self._get_touched(slots)):
            slots += self._update_from_copies(call, slots, self._as_they_were(slots))
        elif self.is_buffered:
            slots += self._update_from_copies(call, slots, slots)
        else:
            if self._has_steps:
                for step in (*self.to_destinations, *self.before):
                    step.run(slots)
            tensors, numbers = call.get_tensors(slots), call.get_numbers(slots)
            slots += _fused_in_place(call.text, self._get_destinations(slots), tensors, numbers)
        if self._has_steps:
            for step in self.after:
                step.run(slots)
        return self._get_results(slots)

    def _run_in_grad_mode(self, slots: list[Any], enabled: bool) -> Sequence[Any]:
        def run() -> Sequence[Any]:
            torch._C._set_grad_enabled(enabled)
            return self.run(slots)

        return restoring(lambda: torch._C._set_grad_enabled(not enabled), run)

    def _as_they_were(self, slots: list[Any]) -> list[Any]:
        """The slots with copies of what is updated, for a backward pass to recompute from."""
        # The op sees only copies, so it cannot refuse an overlap.
        for slot, first in self._find_aliases(slots):
            if _base_of(slots[slot]) is not _base_of(slots[first]):
                reason = "an updated tensor overlaps another that autograd does not tie to it"
                refuse(f"{reason}; clone one of them first", RuntimeError)
        written = {id(_base_of(slots[slot])) for slot in self.updated}
        read = {slot for step in self.before for slot in step.operands}
        copies = list(slots)
        for slot in read.union(self.call.tensors if self.call else ()).intersection(self.touched):
            if id(_base_of(slots[slot])) in written:
                copies[slot] = ops.cast.default(slots[slot], slots[slot].dtype)
        return copies

    def _update_from_copies(self, call: Call, slots: list[Any], read: list[Any]) -> list[Tensor]:
        made: list[int] = []
        for step in self.before:
            step.run(read)
            made += step.targets if isinstance(step, Call) else [step.target]
        for slot in made:
            slots[slot] = read[slot]
        outputs = call.outputs(read)
        for step in self.to_destinations:
            step.run(slots)
        for destination, output in zip(self._get_destinations(slots), outputs, strict=False):
            ops.copy_.default(destination, output)
        return outputs[len(self.destinations) :]

    def aliases(self, slots: list[Any]) -> Aliases:
        """The tensors that an update changes under another name."""
        is_seen = not (self._has_steps or self.is_buffered)
        address_of = _address_of if is_seen else _storage_address_of
        return (
            () if start_apart(self._get_touched(slots), address_of) else self._find_aliases(slots)
        )

    def _find_aliases(self, slots: list[Any]) -> Aliases:
        if len(self.touched) == 1:
            return ()
        return find_aliases({slot: slots[slot] for slot in self.touched}, self.updated)


def is_differentiated(tensors: Sequence[Tensor]) -> bool:
    return forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and _any_requires_grad(*tensors)
    )


def start_apart(
    tensors: Sequence[Tensor], address_of: Callable[[Tensor], int] = _address_of
) -> bool:
    """The op itself refuses any overlap among such tensors, if it sees them."""
    try:
        is_plain = PLAIN_TYPES.issuperset(map(type, tensors))
        return is_plain and len(set(map(address_of, tensors))) == len(tensors)
    except RuntimeError:  # the wrappers of torch.func have no address
        return False


def _storage_address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Picks `slots` from a list, several times faster than a comprehension does."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1 or None) if slots else slice(0))
