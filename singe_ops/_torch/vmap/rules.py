"""The batching rule of each op.

A rule returns what the op does. It either runs the op on stacked tensors, or says it again in other
ops on the batched ones, whose own rules then apply.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse import fuse
from singe_ops._ops.catalog import ELEMENTWISE, REDUCTIONS, overload_named, reduced_dims
from singe_ops._ops.movement import materialize
from singe_ops._torch.vmap import attention, programs
from singe_ops._torch.vmap.call import Call, stacked_dim

_BATCHED = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)

_fused = functools.cache(fuse)


def run_batched(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = Call(overload_named(name), args, kwargs)
    if not call.is_batched(call.arguments):  # only by an outer vmap
        with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
            return call.op(*args, **kwargs)
    call.check_one_sample()
    return RULES[call.op._opname](call)


def _as_program(call: Call) -> Any:
    """A program states how each input promotes, whatever its rank, and reduces any set of dims."""
    return _fused(call.op)(**call.arguments)


def _broadcast(call: Call, least_rank: int = 0) -> Any:
    rank, inputs = max(len(call.shapes[0]), least_rank), call.inputs
    # If only the destination is batched, one input still has to bring the batch's dim.
    names = [name for name, x in inputs.items() if call.is_batched(x)] or list(inputs)[:1]
    return call.run(rank, **{name: call.operand(inputs[name], rank) for name in names})


def _elementwise(call: Call) -> Any:
    inputs = call.inputs.values()
    # A stack of 0-d samples has a dim, which would give it more say in the result's dtype.
    if any(x.dim() == 0 for x in inputs) and len({x.dtype for x in inputs}) > 1:
        return _as_program(call)
    return _broadcast(call)


def _masked_fill(call: Call) -> Any:
    # The op itself takes only a 0-d value.
    return _as_program(call) if call.is_batched(call["value"]) else _broadcast(call)


def _reduction(call: Call) -> Any:
    x, dims = call["x"], reduced_dims(call.op._opname, call["dim"])
    named = range(max(x.dim(), 1)) if dims is None else dims
    stacked_dims = [stacked_dim(dim, x.dim()) for dim in named]
    if x.dim() == 0:
        return call.run(1, x=call.stacked(x, 1), dim=stacked_dims, keepdim=True)
    return call.run(x=call.stacked(x), dim=stacked_dims)


def _search(call: Call) -> Any:
    x, dim = call["x"], call["dim"]
    if dim is None or x.dim() == 0:
        return _as_program(call)
    return call.run(x=call.stacked(x), dim=stacked_dim(dim, x.dim()))


def _from_the_end(call: Call) -> Any:
    """For an op that leaves alone any dims before those that it names."""
    return call.run(**{name: call.stacked(x) for name, x in call.inputs.items()})


def _concat(call: Call) -> Any:
    rank = len(call.shapes[0])
    # Only the 1-D empty tensor may have another rank, and it has to stay one.
    stacks = [
        call.stacked(x) if x.dim() == rank else call.stacked(x).flatten() for x in call["tensors"]
    ]
    return call.run(tensors=stacks, dim=stacked_dim(call["dim"], rank) if rank > 1 else 1)


def _copy_of(view: Callable[[Call, Tensor], Tensor]) -> Callable[[Call], Tensor]:
    """The rule of an op whose result has the elements of a view of `x`, in their order."""

    def rule(call: Call) -> Tensor:
        source = view(call, call["x"])
        out: Tensor | None = call.arguments.get("out")
        if out is None:
            return materialize(source).view(call.shapes[0])
        materialize(source, out=out.view(source.shape))
        return out

    return rule


def _box(call: Call, x: Tensor) -> Tensor:
    for dim, (start, size) in enumerate(zip(call["starts"], call["sizes"], strict=True)):
        x = x.narrow(dim, start, size)
    return x


RULES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "masked_fill": _masked_fill,
    "masked_fill_": _masked_fill,
    "copy_": _broadcast,
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(["argmax", "argmin"], _search),
    **dict.fromkeys(["materialize", "pad", "_pad_backward"], _from_the_end),
    "concat": _concat,
    "permute": _copy_of(lambda call, x: x.permute(call["dims"])),
    "transpose": _copy_of(lambda call, x: x.transpose(call["dim0"], call["dim1"])),
    "slice": _copy_of(_box),
    "repeat_kv": _copy_of(lambda call, x: x.unsqueeze(2).expand(-1, -1, call["n_rep"], -1, -1)),
    "pack_downsample_2d": _copy_of(
        lambda call, x: torch.unflatten(x, 0, (call.shapes[0][0], call["factor"]))
    ),
    "masked_softmax": functools.partial(_broadcast, least_rank=1),
    "rms_norm": attention.norm,
    "add_rms_norm": attention.norm,
    "rope": attention.rope,
    "_rope_like": attention.rope,
    "kv_append": attention.kv_append,
    "fused": programs.fused,
    "fused_": programs.fused_,
}
