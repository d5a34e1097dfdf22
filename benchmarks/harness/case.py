"""A case is one call of one op, written down with meta tensors in place of its inputs.

A meta tensor holds a dtype, sizes, strides and an offset but no data. So a case can be planned,
counted and described without a GPU, and filled with random values as often as timing needs.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import singe_ops

Args = tuple[Any, ...]
Function = Callable[..., Any]


class Accuracy(enum.Enum):
    """How close to torch an op's floating results must come."""

    BIT_EXACT = enum.auto()
    ROUNDED_ONCE = enum.auto()
    ROUNDED_EACH_STEP = enum.auto()


@dataclass(frozen=True)
class Op:
    """A singe op, and the torch expression that does the same with the same arguments."""

    name: str
    eager: Function
    accuracy: Accuracy = Accuracy.ROUNDED_ONCE
    # Whether singe's side is `fuse(eager)` rather than the op called `name`.
    fused: bool = False
    # Roots and logarithms of negative inputs would time and check little but NaN.
    positive_inputs: bool = False
    # Maps the arguments to the views that the op must read, where that is less than all of them.
    reads: Function | None = None

    @cached_property
    def singe(self) -> Function:
        """Looked up on first use, so that a missing op fails only its own cases."""
        function: Function = (
            singe_ops.fuse(self.eager) if self.fused else getattr(singe_ops, self.name)
        )
        return function

    def on(self, *args: Any) -> "Case":
        return Case(self, args)


@dataclass(frozen=True, eq=False)
class Case:
    op: Op
    args: Args

    @cached_property
    def inputs(self) -> list[Tensor]:
        """The views that the op must read."""
        return tensors_in(self.op.reads(*self.args) if self.op.reads else self.args)

    @cached_property
    def outputs(self) -> list[Tensor]:
        """Meta tensors with the sizes and dtypes of torch's results."""
        return tensors_in(self.op.eager(*self.args))

    @cached_property
    def nbytes(self) -> int:
        """The bytes that must move: each distinct input byte once, each output byte once."""
        return distinct_bytes([self.inputs, self.outputs])

    def random_args(self, device: str = "cuda", seed: int = 0) -> Args:
        """The arguments, with each meta tensor replaced by a random one of the same layout."""
        generator = torch.Generator(device).manual_seed(seed)
        args: Args = map_tensors(
            lambda layout: _random_like(layout, generator, self.op.positive_inputs), self.args
        )
        return args

    def __str__(self) -> str:
        """One line from which to rebuild the call. Tensors read `dtype[sizes]:[strides]+offset`."""
        return f"{self.op.name}({', '.join(_describe(arg) for arg in self.args)})"


def meta(dtype: torch.dtype, *sizes: int) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device="meta")


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a value, which may be nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each of its tensors."""
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def distinct_bytes(value: Any) -> int:
    """The size of a value's tensors, with each broadcast dim counted once."""
    return sum(_distinct_elements(tensor) * tensor.element_size() for tensor in tensors_in(value))


def _distinct_elements(tensor: Tensor) -> int:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in dims if stride != 0)


def _random_like(layout: Tensor, generator: torch.Generator, positive: bool) -> Tensor:
    length = layout.untyped_storage().nbytes() // layout.element_size()
    storage = torch.empty(length, dtype=layout.dtype, device=generator.device)
    if storage.is_floating_point() or storage.is_complex():
        storage.normal_(generator=generator)
        if positive:
            storage.abs_()
    elif storage.dtype == torch.bool:
        storage.random_(generator=generator)
    else:
        storage.view(torch.uint8).random_(generator=generator)
    return storage.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def _describe(arg: Any) -> str:
    if isinstance(arg, list | tuple):
        return f"[{','.join(_describe(item) for item in arg)}]"
    if not isinstance(arg, Tensor):
        return repr(arg).removeprefix("torch.")
    strides = "" if arg.is_contiguous() else f":{_describe(arg.stride())}"
    offset = f"+{arg.storage_offset()}" if arg.storage_offset() else ""
    return f"{_describe(arg.dtype)}{_describe(arg.shape)}{strides}{offset}"
