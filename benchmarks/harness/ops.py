"""The ops under measurement, each with the fastest form that a user of plain torch would write."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.harness.case import Accuracy, Op

_EXACT = Accuracy.BIT_EXACT
_STEPWISE = Accuracy.ROUNDED_EACH_STEP


def _materialize(x: Tensor) -> Tensor:
    # Not `contiguous()`, which copies nothing when a random view happens to be dense.
    return x.clone(memory_format=torch.contiguous_format)


def _repeat_kv(x: Tensor, n_rep: int) -> Tensor:
    return _materialize(x.unsqueeze(2).expand(-1, -1, n_rep, -1, -1)).flatten(1, 2)


def _box(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return x[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos.unsqueeze(1) + torch.cat((-second, first), dim=-1) * sin.unsqueeze(1)

    return rotate(q), rotate(k)


def _rope_by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight, eps), total


def _masked_softmax(x: Tensor, hidden: Tensor, scale: float) -> Tensor:
    return (x * scale).masked_fill_(hidden, -math.inf).softmax(-1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.gelu(gate, approximate="tanh") * up


CONCAT = Op("concat", torch.cat, _EXACT)
REPEAT_KV = Op("repeat_kv", _repeat_kv, _EXACT)
MATERIALIZE = Op("materialize", _materialize, _EXACT)
COPY = Op("copy_", Tensor.copy_, _EXACT, reads=lambda dst, src: src)
PERMUTE = Op("permute", lambda x, dims: _materialize(x.permute(dims)), _EXACT)
TRANSPOSE = Op("transpose", lambda x, dim0, dim1: _materialize(x.transpose(dim0, dim1)), _EXACT)
SLICE = Op(
    "slice", lambda x, starts, sizes: _materialize(_box(x, starts, sizes)), _EXACT, reads=_box
)
PAD = Op("pad", torch.nn.functional.pad, _EXACT)

ADD = Op("add", torch.add)
SUB = Op("sub", torch.sub)
MUL = Op("mul", torch.mul)
DIV = Op("div", torch.div)
POW = Op("pow", torch.pow, positive_inputs=True)
HYPOT = Op("hypot", torch.hypot)
ATAN2 = Op("atan2", torch.atan2)
LOGADDEXP = Op("logaddexp", torch.logaddexp)
XLOGY = Op("xlogy", torch.xlogy, positive_inputs=True)
MAXIMUM = Op("maximum", torch.maximum)
REMAINDER = Op("remainder", torch.remainder)
SQUARED_DIFFERENCE = Op("squared_difference", lambda a, b: (a - b) ** 2)
FMA = Op("fma", lambda a, b, c: torch.addcmul(c, a, b))
LERP = Op("lerp", torch.lerp)
CLAMP = Op("clamp", torch.clamp)
EQ = Op("eq", torch.eq)
LT = Op("lt", torch.lt)
BITWISE_AND = Op("bitwise_and", torch.bitwise_and)
BITWISE_XOR = Op("bitwise_xor", torch.bitwise_xor)
WHERE = Op("where", torch.where, _EXACT)
MASKED_FILL = Op("masked_fill", torch.masked_fill, _EXACT)
CAST = Op("cast", lambda x, dtype: x.to(dtype, copy=True))

SUM = Op("sum", torch.sum)
MEAN = Op("mean", torch.mean)
NANSUM = Op("nansum", torch.nansum)
AMAX = Op("amax", torch.amax)
AMIN = Op("amin", torch.amin)
ARGMAX = Op("argmax", torch.argmax)
ARGMIN = Op("argmin", torch.argmin)
LOGSUMEXP = Op("logsumexp", torch.logsumexp)
SUM_SQUARE = Op("sum_square", lambda x, dim, keepdim: x.square().sum(dim, keepdim))
VECTOR_NORM = Op("vector_norm", torch.linalg.vector_norm)

ROPE = Op("rope", _rope, _STEPWISE)
ROPE_BY_HALVES = Op("rope_by_halves", _rope_by_halves, _STEPWISE, fused=True)
RMS_NORM = Op("rms_norm", _rms_norm, _STEPWISE)
ADD_RMS_NORM = Op("add_rms_norm", _add_rms_norm, _STEPWISE)
MASKED_SOFTMAX = Op("masked_softmax", _masked_softmax, _STEPWISE)
SWIGLU = Op("swiglu", _swiglu, _STEPWISE)
GEGLU = Op("geglu", _geglu, _STEPWISE)
