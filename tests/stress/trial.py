"""One random call: its arguments, and what must hold after it."""

import torch

from tests.stress import attention, elementwise, gathers, movement, reductions
from tests.support import compare
from tests.support.dtypes import EVERY, FLOATS
from tests.support.guard import assert_guard_intact
from tests.support.tensors import bytes_of, storage_bytes
from tests.table import Sample
from tests.table import elementwise as elementwise_table

SAMPLERS = movement.SAMPLERS | elementwise.SAMPLERS | reductions.SAMPLERS | attention.SAMPLERS
SAMPLERS |= gathers.SAMPLERS

# The table's tolerances are set on dozens of values. The worst of a billion lies further out.
TAIL = 2


def with_out(draw, sample, result):
    """`sample`, most often with an `out=` for a tensor like `result`."""
    wants_out, in_place, wider = (draw.form.chance(odds) for odds in (0.7, 0.2, 0.1))
    if not (draw.op.has_out and wants_out):
        return sample
    is_elementwise = draw.op in elementwise_table.OPS
    first, *others = sample.tensors
    if is_elementwise and in_place and (first.shape, first.dtype) == (result.shape, result.dtype):
        out = draw.destination(result.shape, result.dtype)
        bytes_of(out).copy_(bytes_of(first))
        sample = sample.with_tensors([out, *others])
    else:
        widens = is_elementwise and wider and result.dtype in FLOATS
        out = draw.destination(result.shape, torch.float64 if widens else result.dtype)
    return Sample(*sample.args, **sample.kwargs, out=out)


class Trial:
    def __init__(self, draw):
        self.op = draw.op
        sample = SAMPLERS[self.op.name](draw)
        self.ulps = TAIL * self.op.ulps + draw.extra_ulps
        self.expected = self.op.expected(sample)
        self.sample = with_out(draw, sample, self.expected[0])

    def check(self, results, after):
        """`after` is the sample as the call left it."""
        out = after.kwargs.get("out")
        for actual, expected in zip(results, self.expected, strict=True):
            if out is None:
                compare.assert_same_strides(actual, expected)
            elif out.dtype != expected.dtype:  # it was rounded before it was widened
                compare.assert_within(out, out.to(expected.dtype).to(out.dtype))
                actual = out.to(expected.dtype)
            if self.op.dtypes == EVERY:  # it only moves or converts
                compare.assert_same_bits(actual, expected)
            else:
                compare.assert_within(actual, expected, self.ulps, self.op.scale)
        destinations = [out, *self.op.updated(after)]
        for tensor, before in zip(after.tensors, self.sample.tensors, strict=True):
            assert tensor.stride() == before.stride(), "an argument's strides changed"
            if any(tensor is destination for destination in destinations):
                assert_guard_intact(tensor)
            else:
                unchanged = torch.equal(storage_bytes(tensor), storage_bytes(before))
                assert unchanged, "an input was written"
