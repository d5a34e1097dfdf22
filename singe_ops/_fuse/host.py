"""The part of a trace that runs in Python at each call.

It does the arithmetic among numbers, reads what the function captures, and checks each thing that
the trace assumed. Values live in numbered slots, of which the call's leaves are the first.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch


class Step(NamedTuple):
    target: int
    function: Callable[[Any, Any], Any]
    first: int
    second: int


@dataclasses.dataclass(frozen=True, slots=True)
class HostProgram:
    constants: list[Any]  # the slots after the leaves, with None for those that a step fills
    steps: tuple[Step, ...]

    def run(self, leaves: list[Any]) -> list[Any] | None:
        """The slots for this call, or None if the trace does not fit it."""
        slots = leaves + self.constants
        try:
            for target, function, first, second in self.steps:
                slots[target] = function(slots[first], slots[second])
        except Exception:
            # If it is the function's own error, such as a division by zero, tracing it again
            # raises that from the user's line.
            return None
        return slots


class BrokenAssumptionError(Exception):
    pass


def is_same(value: object, expected: object) -> None:
    if value is not expected:
        raise BrokenAssumptionError


def is_equal(value: Any, expected: object) -> None:
    if isinstance(expected, float) and (expected == 0 or math.isnan(expected)):
        is_alike(float(value), expected)
    elif value != expected:
        raise BrokenAssumptionError


def is_alike(value: object, expected: object) -> None:
    """Tells 1 from 1.0, and 0.0 from -0.0, and takes NaN for NaN."""
    if value is not expected and repr(value) != repr(expected):
        raise BrokenAssumptionError


def has_type(value: object, expected: type) -> None:
    is_same(type(value), expected)


def unary(value: Any, function: Callable[[Any], Any]) -> Any:
    return function(value)


def shape_of(tensor: torch.Tensor, _: None) -> torch.Size:
    return tensor.shape


class Host:
    """Records a host program, and runs each step at once on the values of the call being traced."""

    def __init__(self, leaves: list[Any]) -> None:
        self.values = [example_of(leaf) for leaf in leaves]
        self._leaf_count = len(leaves)
        self._steps: dict[tuple[Any, ...], Step] = {}
        self._constants: dict[int, int] = {}
        self._checks: set[int] = set()

    def constant(self, value: object) -> int:
        if id(value) not in self._constants:
            self._constants[id(value)] = len(self.values)
            self.values.append(value)
        return self._constants[id(value)]

    def reserve(self) -> int:
        """A slot for a tensor that the call makes after the host program has run."""
        self.values.append(None)
        return len(self.values) - 1

    def compute(self, function: Callable[[Any, Any], Any], first: int, second: int) -> int:
        key = (function, first, second)
        if key not in self._steps:
            with torch._C.DisableTorchFunction():
                self.values.append(example_of(function(self.values[first], self.values[second])))
            self._steps[key] = Step(len(self.values) - 1, *key)
        return self._steps[key].target

    def apply(self, function: Callable[[Any, Any], Any], slot: int, constant: object) -> int:
        return self.compute(function, slot, self.constant(constant))

    def check(self, test: Callable[[Any, Any], None], first: int, second: int) -> None:
        self._checks.add(self.compute(test, first, second))

    def pin(self, slot: int, test: Callable[[Any, Any], None] = is_equal) -> Any:
        """The value in `slot`, which the trace from here on assumes."""
        self.check(test, slot, self.constant(self.values[slot]))
        return self.values[slot]

    def finish(self, wanted: Iterable[int]) -> HostProgram:
        """The steps that the checks and the `wanted` slots need."""
        live = self._checks.union(wanted)
        steps = []
        for step in reversed(self._steps.values()):
            if step.target in live:
                live.update((step.first, step.second))
                steps.append(step)
        kept = live.intersection(self._constants.values())
        constants = [value if slot in kept else None for slot, value in enumerate(self.values)]
        return HostProgram(constants[self._leaf_count :], tuple(reversed(steps)))


def example_of(value: Any) -> Any:
    """A plain value for a symbolic one, so that tracing alone constrains no symbol."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value
    return value.node.pytype(value.node.hint if value.node.has_hint() else 1)
