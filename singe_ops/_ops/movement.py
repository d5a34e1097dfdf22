"""Ops that only move data. They take every dtype and layout, and are bit-exact."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from singe_ops._ops.overloads import Direct, Number, call, ops

__all__ = [
    "concat",
    "copy_",
    "materialize",
    "pack_downsample_2d",
    "pad",
    "permute",
    "repeat_kv",
    "slice",
    "transpose",
]

_concat: Direct = ops.concat.default._op
_repeat_kv: Direct = ops.repeat_kv.default._op


def concat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Joins tensors along `dim`, as `torch.cat`. Each may have its own strides and dtype."""
    if out is None and not is_dynamo_compiling():
        return _concat(tensors, dim)
    return call(ops.concat, out, tensors, dim)


def repeat_kv(x: Tensor, n_rep: int, *, out: Tensor | None = None) -> Tensor:
    """Repeats each head of `[B, H, S, D]` to give `[B, H * n_rep, S, D]`.

    Output head `h` is input head `h // n_rep`.
    """
    if out is None and not is_dynamo_compiling():
        return _repeat_kv(x, n_rep)
    return call(ops.repeat_kv, out, x, n_rep)


def materialize(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A contiguous copy of any view. Unlike `x.contiguous()`, it always copies."""
    return call(ops.materialize, out, x)


def copy_(dst: Tensor, src: Tensor) -> Tensor:
    """Copies `src` into `dst` on one device, broadcasting and converting, and returns `dst`."""
    return call(ops.copy_, None, dst, src)


def permute(x: Tensor, dims: Sequence[int], *, out: Tensor | None = None) -> Tensor:
    """`x.permute(dims)`, as a contiguous copy."""
    return call(ops.permute, out, x, dims)


def transpose(x: Tensor, dim0: int = -2, dim1: int = -1, *, out: Tensor | None = None) -> Tensor:
    """`x.transpose(dim0, dim1)`, as a contiguous copy."""
    return call(ops.transpose, out, x, dim0, dim1)


def slice(
    x: Tensor, starts: Sequence[int], sizes: Sequence[int], *, out: Tensor | None = None
) -> Tensor:
    """The box of `sizes` at `starts`, one entry for each dim, as a contiguous copy.

    A box that leaves `x` is an error.
    """
    return call(ops.slice, out, x, starts, sizes)


def pad(
    x: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: Number | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Pads or crops `x`, as `torch.nn.functional.pad`.

    `pad` holds the amounts before and after each dim, last dim first; a negative one crops. `mode`
    is "constant", which fills with `value` or zero, "reflect", "replicate" or "circular".
    """
    return call(ops.pad, out, x, pad, mode, value)


def pack_downsample_2d(x: Tensor, factor: int, *, out: Tensor | None = None) -> Tensor:
    """Puts each `factor` rows side by side: `[rows, cols]` to `[rows / factor, cols * factor]`."""
    return call(ops.pack_downsample_2d, out, x, factor)
