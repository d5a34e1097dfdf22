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
from singe_ops._ops.overloads import ops
from singe_ops._program.graph import Program
from singe_ops._program.text import write
from singe_ops._unobserved import restoring

_fused: Callable[..., list[Tensor]] = ops.fused.default._op
_fused_in_place: Callable[..., list[Tensor]] = ops.fused_.default._op
_address_of = Tensor.data_ptr
_any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad


@dataclasses.dataclass(eq=False)
class Trace:
    host: HostProgram
    program: Program | None  # None if the function computes no tensor
    inputs: tuple[int, ...]  # the slots of the program's inputs, in its order
    tensors: tuple[int, ...]
    numbers: tuple[int, ...]
    updated: tuple[int, ...]  # the slots that the program's first outputs are written to
    aliased: tuple[int, ...]  # the slots that were traced as holding the same elements as another
    results: tuple[int, ...]  # slots; the op's outputs are appended, and counted from the end
    layout: Layout
    constants: frozenset[str]
    grad_mode: bool | None  # if the function sets another than its caller's

    def __post_init__(self) -> None:
        self.text = write(self.program) if self.program else ""
        self.assemble = assembler(self.layout)
        self._touched = sorted({*self.tensors, *self.updated, *self.aliased})
        self._get_touched = _getter(self._touched)
        self._get_tensors = _getter(self.tensors)
        self._get_numbers = _getter(self.numbers)
        self._get_updated = _getter(self.updated)
        self._get_results = _getter(self.results)

    def run(self, slots: list[Any]) -> Sequence[Any]:
        """Returns the leaves of the function's result."""
        if self.grad_mode is not None and self.grad_mode != torch.is_grad_enabled():
            return self._run_in_grad_mode(slots, self.grad_mode)
        tensors, numbers = self._get_tensors(slots), self._get_numbers(slots)
        if not self.updated:
            if self.program:
                slots += _fused(self.text, tensors, numbers)
        elif forward_ad._current_level >= 0 or (
            torch.is_grad_enabled() and _any_requires_grad(*self._get_touched(slots))
        ):
            slots += self._update_differentiably(slots)
        else:
            updated = self._get_updated(slots)
            slots += _fused_in_place(self.text, updated, tensors, numbers)
        return self._get_results(slots)

    def _run_in_grad_mode(self, slots: list[Any], enabled: bool) -> Sequence[Any]:
        def run() -> Sequence[Any]:
            torch._C._set_grad_enabled(enabled)
            return self.run(slots)

        return restoring(lambda: torch._C._set_grad_enabled(not enabled), run)

    def _update_differentiably(self, slots: list[Any]) -> list[Tensor]:
        # The op sees only copies, so it cannot refuse an overlap.
        for slot, first in self._find_aliases(slots):
            if _base_of(slots[slot]) is not _base_of(slots[first]):
                reason = "an updated tensor overlaps another that autograd does not tie to it"
                refuse(f"{reason}; clone one of them first", RuntimeError)
        # The backward pass recomputes from the inputs, so it needs them as they were.
        written = {id(_base_of(tensor)) for tensor in self._get_updated(slots)}
        tensors = [
            ops.cast.default(tensor, tensor.dtype) if id(_base_of(tensor)) in written else tensor
            for tensor in self._get_tensors(slots)
        ]
        outputs = _fused(self.text, tensors, self._get_numbers(slots))
        for destination, output in zip(self._get_updated(slots), outputs, strict=False):
            ops.copy_.default(destination, output)
        return outputs[len(self.updated) :]

    def aliases(self, slots: list[Any]) -> Aliases:
        """The tensors that an update changes under another name."""
        tensors = self._get_touched(slots)
        # The op itself refuses an overlap among plain tensors that start apart.
        if PLAIN_TYPES.issuperset(map(type, tensors)):
            try:
                addresses = set(map(_address_of, tensors))
            except RuntimeError:  # the wrappers of torch.func have none
                return self._find_aliases(slots)
            if len(addresses) == len(tensors):
                return ()
        return self._find_aliases(slots)

    def _find_aliases(self, slots: list[Any]) -> Aliases:
        if len(self._touched) == 1:
            return ()
        return find_aliases({slot: slots[slot] for slot in self._touched}, self.updated)


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Picks `slots` from a list, several times faster than a comprehension does."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1 or None) if slots else slice(0))
