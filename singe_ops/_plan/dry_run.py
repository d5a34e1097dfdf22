"""Runs singe ops on meta copies of their tensors, so that nothing real is read or written."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from singe_ops._unobserved import restoring

# Torch's allocators align to this, and no kernel cares about more.
_ALIGNMENT = 64

_IN_PLACE = re.compile(r".*[^_]_|__(setitem|i(and|or|xor|lshift|rshift))__")


class Gpu(NamedTuple):
    """All that the planner knows about a GPU."""

    architecture: int
    multiprocessors: int
    l2_bytes: int
    threads_per_multiprocessor: int


class DryRun(TorchFunctionMode):
    """While active, swaps the tensors of each singe op for meta copies, and collects launches.

    Swapping at the op, and not in the caller's arguments, also covers the tensors that a fused
    function captures.
    """

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.launches: list[dict[str, Any]] = []
        self._gpu = gpu
        self._calls: list[Callable[[], object]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "_qualified_op_name", None) or getattr(func, "_name", "")
        if not name.startswith(
            ("singe::", "_singe::foreach", "_singe::matvec", "_singe::rope_append")
        ):
            _refuse_a_write(func, args, kwargs)
            if func is torch.randint:  # a fused function's seed, which would advance the generator
                kwargs = kwargs | {"device": "meta"}
            return func(*args, **kwargs)
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        copies = _meta_copies_of(tensors, name.partition(".")[0])
        args, kwargs = pytree.tree_map_only(Tensor, lambda real: copies[id(real)], (args, kwargs))
        self._calls.append(functools.partial(func, *args, **kwargs))
        return self._planning(self._calls[-1], compiles=False)

    def compile(self) -> None:
        """Plans the same calls again, and builds their kernels."""
        with torch._C._InferenceMode(True):  # whatever mode the calls were allowed in
            self._planning(lambda: [call() for call in self._calls], compiles=True)

    def _planning(self, action: Callable[[], object], compiles: bool) -> object:
        def run() -> object:
            torch.ops._singe.begin_plan(*self._gpu)
            result = action()
            self.launches += torch.ops._singe.end_plan(compiles)
            return result

        return restoring(lambda: torch.ops._singe.end_plan(False), run)


def _refuse_a_write(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Only singe's ops get meta copies, so any other function would change the real tensor."""
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = kwargs.get("inplace") or _IN_PLACE.fullmatch(name)
    written = pytree.tree_leaves([kwargs.get("out"), args[:1] if in_place else ()])
    if any(isinstance(tensor, Tensor) and not tensor.is_meta for tensor in written):
        raise ValueError(
            f"singe_ops.plan: expected a singe op or a fused function, but the call runs torch's "
            f"`{name}`, which would change a tensor"
        )


def _meta_copies_of(tensors: list[Tensor], op: str) -> dict[int, Tensor]:
    def is_host_scalar(tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.dim() == 0

    placed = [tensor.device for tensor in tensors if not is_host_scalar(tensor)]
    # Meta tensors stand for any device, and the results of a dry run are meta.
    devices = list(dict.fromkeys(device for device in placed if device.type != "meta"))
    if len(devices) > 1:
        raise RuntimeError(
            f"{op}: expected all tensors on one device, but got {devices[0]} and {devices[1]}"
        )
    # Beside a GPU's tensors, a host scalar is a kernel parameter, and the op must see it as one.
    on_gpu = any(device.type != "cpu" for device in placed)
    storages: dict[int, torch.UntypedStorage] = {}
    return {
        id(tensor): tensor.clone()
        if on_gpu and is_host_scalar(tensor)
        else _meta_copy(tensor, storages)
        for tensor in tensors
    }


def _meta_copy(tensor: Tensor, storages: dict[int, torch.UntypedStorage]) -> Tensor:
    """A meta tensor that the planner, and the checks before it, cannot tell from `tensor`."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor  # for the op to refuse
    storage = tensor.untyped_storage()
    # Memory from NumPy or DLPack may start anywhere. The copy shows that in its offset.
    skew = 0 if tensor.is_meta else storage.data_ptr() % _ALIGNMENT
    memory = torch.empty(skew + storage.nbytes(), dtype=torch.uint8, device="meta")
    shared = storages.setdefault(storage._cdata, memory.untyped_storage())
    offset = tensor.storage_offset() + skew // tensor.element_size()
    with torch._C._InferenceMode(tensor.is_inference()):
        copy = torch.empty(0, dtype=tensor.dtype, device="meta")
        copy.set_(shared, offset, tensor.shape, tensor.stride())
        torch._C._set_conj(copy, tensor.is_conj())
        torch._C._set_neg(copy, tensor.is_neg())
        if tensor.requires_grad and not tensor.is_leaf:
            _Computed.apply(copy, torch.empty(0, requires_grad=True))  # type: ignore[no-untyped-call, unused-ignore]
        return copy.requires_grad_(tensor.requires_grad)


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, since autograd lets such a one be updated in place, but no leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor
