"""What the host does to real tensors around a function's programs: views, and a few copies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor

from singe_ops._ops.overloads import ops


class Step(NamedTuple):
    target: int
    function: Callable[..., Any]
    operands: tuple[int, ...]

    def run(self, slots: list[Any]) -> None:
        slots[self.target] = self.function(*[slots[slot] for slot in self.operands])


def _slice(x: Tensor, dim: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return x[(slice(None),) * dim + (slice(start, stop, step),)]


def split(x: Tensor, dim: int, *lengths: int) -> Sequence[Tensor]:
    return x.split_with_sizes(lengths, dim)


def _concat(*operands: Any) -> Tensor:
    joined: Tensor = ops.concat.default(operands[:-1], operands[-1])
    return joined


def _scatter(old: Tensor, new: Tensor, views: tuple[tuple[str, int], ...], *rest: Any) -> Tensor:
    """A copy of `old` with `new` written through `views`, each a kind and a count of `rest`."""
    if is_functorch_wrapped_tensor(new):  # under `vmap`, the copy has to be mapped where `new` is
        old = torch.where(new.new_ones((), dtype=torch.bool), old, old)
    result: Tensor = ops.cast.default(old, old.dtype)
    part = result
    for kind, count in views:
        part, rest = STEPS[kind](part, *rest[:count]), rest[count:]
    ops.copy_.default(part, new)
    return result


# Dims count from the front.
STEPS: dict[str, Callable[..., Tensor]] = {
    "slice": _slice,
    "select": torch.select,
    "unsqueeze": torch.unsqueeze,
    "squeeze": lambda x, *dims: x.squeeze(dims),
    "permute": lambda x, *dims: x.permute(dims),
    "expand": lambda x, *sizes: x.expand(sizes),
    "view": lambda x, *sizes: x.view(sizes),
    "reshape": lambda x, *sizes: x.reshape(sizes),
    "flatten": torch.flatten,
    "unflatten": lambda x, dim, *sizes: torch.unflatten(x, dim, sizes),
    "contiguous": lambda x: x if x.is_contiguous() else ops.materialize.default(x),
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "concat": _concat,
    "scatter": _scatter,
    "seed": lambda x: torch.randint(2**62, (), device=x.device),
}

# Strides decide whether these give a view or a copy, and a trace does not know them.
MAY_COPY = ("reshape", "flatten", "contiguous")
DETACHES = ("detach", "data")
