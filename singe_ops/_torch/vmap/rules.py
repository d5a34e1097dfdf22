"""The batching rule of each op that is not a program.

A rule returns what the op does. It either runs the op on stacked tensors, or says it again in other
ops on the batched ones, whose own rules then apply.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from singe_ops._ops.catalog import INFERENCE_ONLY, LOSSES, overload_named
from singe_ops._ops.movement import materialize
from singe_ops._program.lowering import is_program
from singe_ops._torch import autocast
from singe_ops._torch.vmap import attention, programs
from singe_ops._torch.vmap.call import Call, stacked_dim

_BATCHED = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)


def run_batched(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = Call(overload_named(name), args, kwargs)
    if not call.is_batched(call.arguments):  # only by an outer vmap
        with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
            return call.op(*args, **kwargs)
    if call.op._opname in INFERENCE_ONLY:
        raise NotImplementedError(
            f"{call.op._schema.name}: this op has no rule for vmap; put the samples in dim 0"
        )
    # Autocast comes after vmap, where it would see only `singe::fused`.
    if kernel := autocast.pending_kernel(name):
        return kernel(*args, **kwargs)
    call.check_one_sample()
    return programs.run(call) if is_program(call.op) else RULES[call.op._opname](call)


def _copy(call: Call) -> Any:
    rank = call["dst"].dim()
    return call.run(src=call.operand(call["src"], rank))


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


def _gather_backward(call: Call) -> Any:
    terms, index = call["terms"], call["index"]
    sizes = [call.size, *[1] * (terms.dim() - len(call["sizes"])), *call["sizes"]]
    # An index that the samples share is sorted once.
    stack = call.stacked(index, terms.dim()) if call.is_batched(index) else index
    return call.run(terms=call.stacked(terms), index=stack, sizes=sizes)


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


def _sample_by_sample(call: Call) -> Any:
    """For an op that reduces all of a sample, and whose samples are large."""
    stacks = {name: call.stacked(x) for name, x in call.inputs.items()}
    # An empty batch has no sample to tell the shapes of the results, so it gets one of zeros.
    samples = [{name: x[index] for name, x in stacks.items()} for index in range(call.size)] or [
        {name: x.new_zeros(x.shape[1:]) for name, x in stacks.items()}
    ]
    results = [call.op(**call.arguments | sample) for sample in samples]
    return pytree.tree_map(
        lambda *each: call.batched(torch.stack(each)[: call.size], each[0].shape), *results
    )


RULES: dict[str, Callable[[Call], Any]] = {
    "copy_": _copy,
    **dict.fromkeys(["materialize", "pad", "_pad_backward"], _from_the_end),
    "concat": _concat,
    "_gather_backward": _gather_backward,
    "permute": _copy_of(lambda call, x: x.permute(call["dims"])),
    "transpose": _copy_of(lambda call, x: x.transpose(call["dim0"], call["dim1"])),
    "slice": _copy_of(_box),
    "repeat_kv": _copy_of(lambda call, x: x.unsqueeze(2).expand(-1, -1, call["n_rep"], -1, -1)),
    "pack_downsample_2d": _copy_of(
        lambda call, x: torch.unflatten(x, 0, (call.shapes[0][0], call["factor"]))
    ),
    "rope": attention.rope,
    "_rope_like": attention.rope,
    "kv_append": attention.kv_append,
    **dict.fromkeys(LOSSES, _sample_by_sample),
}
