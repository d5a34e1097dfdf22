"""Reads the text of a program, which the op has validated before."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import torch


@dataclasses.dataclass(frozen=True)
class Reads:
    """All that a value is computed from."""

    tensors: frozenset[int] = frozenset()  # indices in `tensors`
    positions: frozenset[int] = frozenset()  # indices in `numbers`, which name the dims
    rows: bool = False

    def __or__(self, other: "Reads") -> "Reads":
        return Reads(
            self.tensors | other.tensors, self.positions | other.positions, self.rows or other.rows
        )


@dataclasses.dataclass(frozen=True)
class Value:
    operation: str
    arguments: Sequence[int]
    words: Sequence[str]  # the rest of its line
    reads: Reads


@dataclasses.dataclass(frozen=True)
class Output:
    value: int
    reads: Reads
    reduction: str | None = None
    order: float | None = None  # of a norm
    dtype: str | None = None  # that a reduction's result is converted to

    def __str__(self) -> str:
        verb = f"reduce {self.reduction}" if self.reduction else "output"
        words = (verb, f"%{self.value}", self.order, self.dtype)
        return " ".join(str(word) for word in words if word is not None)


@dataclasses.dataclass(frozen=True)
class Program:
    values: Sequence[Value]
    outputs: Sequence[Output]
    _text_of_values: str

    def text_with(self, outputs: Iterable[Output]) -> str:
        """The text of the same values, with other outputs."""
        return self._text_of_values + "".join(f"{output}\n" for output in outputs)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    header, *lines = text.splitlines()
    values: list[Value] = []
    outputs: list[Output] = []
    value_lines = [header]
    tensors = numbers = 0
    for line in lines:
        first, *words = line.split()
        arguments = [int(word[1:]) for word in words if word.startswith("%")]
        reads = functools.reduce(Reads.__or__, (values[i].reads for i in arguments), Reads())
        if first == "output":
            outputs.append(Output(arguments[0], reads))
        elif first == "reduce":
            reduction, _, *rest = words
            order = float(rest.pop(0)) if reduction == "vector_norm" else None
            outputs.append(Output(arguments[0], reads, reduction, order, *rest))
        else:
            operation = words[1]
            if operation in ("tensor", "scalar"):
                reads = Reads(tensors=frozenset([tensors]))
                tensors += 1
            elif operation in ("number", "position"):
                reads = Reads(positions=frozenset([numbers] if operation == "position" else []))
                numbers += 1
            elif operation.startswith("row_"):
                reads |= Reads(rows=True)
            values.append(Value(operation, arguments, words[2 + len(arguments) :], reads))
            value_lines.append(line)
    return Program(values, outputs, "\n".join([*value_lines, ""]))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
