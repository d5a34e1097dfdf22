"""What a row of the table holds."""

import dataclasses
from collections.abc import Callable

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import singe_ops
from tests.support import compare, values
from tests.support.dtypes import name_of
from tests.support.tensors import Maker, moved


class Sample:
    """The arguments of one call."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    @property
    def tensors(self):
        return tensors_in((self.args, self.kwargs))

    def map(self, function):
        """The same call, with `function` applied to each tensor."""
        args, kwargs = pytree.tree_map_only(torch.Tensor, function, (self.args, self.kwargs))
        return Sample(*args, **kwargs)

    def with_tensors(self, tensors):
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))

    def to(self, device):
        return self.map(lambda tensor: moved(tensor, device))

    def apply(self, function, **more):
        return function(*self.args, **self.kwargs, **more)

    def __repr__(self):
        shown = self.map(_described)
        keywords = [f"{name}={value}" for name, value in shown.kwargs.items()]
        return f"({', '.join([*map(str, shown.args), *keywords])})"


@dataclasses.dataclass(frozen=True)
class Op:
    name: str  # in `torch.ops.singe`
    sampler: Callable  # yields Samples from a Maker; the first is the plainest
    reference: Callable  # gives the values, dtypes and strides of the results, on the CPU
    dtypes: tuple  # all that it takes; the first is the usual one
    variant: str = ""  # tells rows of one op apart
    domain: Callable = values.ordinary
    ulps: float = 0  # with `scale`, the tolerance of `compare.assert_within`
    scale: float = 0
    differentiable: bool = True
    updates: tuple = ()  # the positions of the arguments that it writes
    public: bool = True  # it has a wrapper in `singe_ops`

    def __str__(self):
        return self.label

    @property
    def label(self):
        return f"{self.name}_{self.variant}" if self.variant else self.name

    @property
    def function(self):
        return getattr(singe_ops if self.public else torch.ops.singe, self.name)

    @property
    def has_out(self):
        return "out" in getattr(torch.ops.singe, self.name).overloads()

    def samples(self, dtype=None):
        return list(self.sampler(Maker(dtype or self.dtypes[0], self.domain)))

    def updated(self, sample):
        return tensors_in([sample.args[position] for position in self.updates])

    def expected(self, sample):
        """The reference's results, and then the arguments that it updates."""
        return self.outcome(self.reference, sample.to("cpu"))

    def outcome(self, function, sample):
        return tensors_in(sample.apply(function)) + self.updated(sample)

    def assert_values(self, actual, expected):
        compare.assert_within(actual, expected, self.ulps, self.scale)

    def assert_outcome(self, results, sample):
        """Checks the values, dtypes, shapes and strides of an `outcome` of `sample`."""
        for actual, expected in zip(results, self.expected(sample), strict=True):
            self.assert_values(actual, expected)
            compare.assert_same_strides(actual, expected)

    def check(self, sample, device):
        with compare.about(f"{self}{sample}"):
            self.assert_outcome(self.outcome(self.function, sample.to(device)), sample)

    def dispatched(self, sample, **more):
        """The overload that a call reaches, and the arguments that it gets."""
        with _Recorder() as recorder:
            sample.to("cpu").apply(self.function, **more)
        (call,) = recorder.calls
        return call


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if overload.namespace == "singe":
            self.calls.append((overload, Sample(*args, **kwargs or {}).to("cpu")))
        return overload(*args, **kwargs or {})


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def _described(tensor):
    strides = ",".join(map(str, tensor.stride()))
    return f"{name_of(tensor.dtype)}{list(tensor.shape)}:{strides}+{tensor.storage_offset()}"
