"""Finds the tensors of a call that an update changes under another name, by their memory."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C import _functorch

from singe_ops._fuse.errors import refuse
from singe_ops._fuse.host import example_of
from singe_ops._ops.overloads import ops
from singe_ops._program.graph import Node, Output, Program
from singe_ops._program.text import write
from singe_ops._unobserved import unobserved

# Pairs of a slot and the first one that holds the same elements.
Aliases: TypeAlias = tuple[tuple[int, int], ...]

# These have an address, unless they are wrappers of torch.func.
PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])

_WIDEST_ELEMENT = 16


class _View(NamedTuple):
    memory: object  # a device, or a storage that has no address
    start: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    elements: object  # the same for views that start together and broadcast element by element

    @property
    def end(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1) * self.dtype.itemsize


def find_aliases(tensors: Mapping[int, Tensor], updated: Collection[int]) -> Aliases:
    """Refuses any other overlap with an `updated` one among `tensors`, which go by their slots."""
    views = {slot: _view_of(tensor) for slot, tensor in tensors.items()}
    first_slots: dict[int, int] = {}
    for target in updated:
        written, same = views[target], []
        for slot, view in views.items():
            if view.memory != written.memory or 0 in (*view.shape, *written.shape):
                continue
            if view.start == written.start and view.elements == written.elements:
                same.append(slot)
            elif view.start == written.start or unobserved(_overlap, written, view):
                refuse(
                    f"an updated tensor overlaps another of shape {list(tensors[slot].shape)}; "
                    "clone one of them first",
                    RuntimeError,
                )
        first_slots |= dict.fromkeys(same[1:], same[0]) if same else {}
    return tuple(first_slots.items())


def _view_of(tensor: Tensor) -> _View:
    layers: list[Any] = [tensor]
    while (inner := _inside(layers[-1])) is not None:
        layers.append(inner)
    x = layers[-1]
    if x.layout != torch.strided or x.is_nested:  # for the op to refuse
        return _View(id(x), 0, x.dtype, (), (), None)
    if type(x) in PLAIN_TYPES and not x.is_meta and not torch._is_functional_tensor(x):
        memory, start = x.device, x.data_ptr()
    else:
        memory = torch._C._storage_id(x)  # type: ignore[attr-defined]
        start = example_of(x.storage_offset()) * x.dtype.itemsize
    # Only the outermost says how it broadcasts, and only the innermost where a batch lies.
    steps = _steps(tensor, from_end=True), sorted(_steps(x, from_end=False))
    elements = x.dtype, x.is_conj(), x.is_neg(), tensor.dim() == 0, steps
    shape, strides = (tuple(map(example_of, numbers)) for numbers in (x.shape, x.stride()))
    return _View(memory, start, x.dtype, shape, strides, elements)


def _inside(tensor: Any) -> Any:
    """The tensor that a wrapper of torch.func, or a subclass such as DTensor, keeps its data in."""
    if _functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor):
        return _functorch.get_unwrapped(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        return getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return None


def _steps(tensor: Tensor, from_end: bool) -> list[tuple[int, int, int]]:
    """The dims that have more than one element."""
    dims = range(-tensor.dim(), 0)
    steps = [(dim, example_of(tensor.shape[dim]), example_of(tensor.stride(dim))) for dim in dims]
    return [(dim if from_end else 0, size, step) for dim, size, step in steps if size > 1]


def _overlap(written: _View, read: _View) -> bool:
    """Asks the op, on meta copies, so that the search among strides is written once."""
    if written.end <= read.start or read.end <= written.start:
        return False
    base = min(written.start, read.start) // _WIDEST_ELEMENT * _WIDEST_ELEMENT
    size = max(written.end, read.end) - base
    storage = torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage()
    copies = [
        torch.empty(0, dtype=view.dtype, device="meta").set_(
            storage, (view.start - base) // view.dtype.itemsize, view.shape, view.strides
        )
        for view in (written, read)
    ]
    inputs = tuple(Node("tensor", (), copy.dtype) for copy in copies)
    try:
        ops.fused_.default(write(Program(inputs, (Output(inputs[0]),))), copies[:1], copies, [])
    except RuntimeError as error:
        if "overlaps" not in str(error):
            raise
        return True
    return False
