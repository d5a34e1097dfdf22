"""What a directed case holds."""

import dataclasses
from collections.abc import Callable

import torch

from tests.support import layouts
from tests.support.dtypes import name_of
from tests.support.tensors import Maker
from tests.table import Sample, op_named


@dataclasses.dataclass(frozen=True)
class Path:
    name: str
    reaches: str  # a pattern for the kernels' variants, so that the case cannot drift elsewhere
    label: str  # of a row of the table
    sampler: Callable  # a Sample, from a Maker and a factor for one of its sizes
    dtype: torch.dtype = torch.float32
    out: Callable = layouts.dense

    def __str__(self):
        return f"{self.name}-{name_of(self.dtype)}"

    @property
    def op(self):
        return op_named(self.label)

    def sample(self, factor, domain):
        return self.sampler(Maker(self.dtype, domain), factor)


def one_input(shape, *arguments, layout=layouts.dense):
    """A sampler whose factor multiplies the first dim."""
    return lambda make, n: Sample(make((shape[0] * n, *shape[1:]), layout), *arguments)


def paths(name, reaches, label, sampler, *dtypes, out=layouts.dense):
    return [Path(name, reaches, label, sampler, dtype, out) for dtype in dtypes or [torch.float32]]
