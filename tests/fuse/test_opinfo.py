"""Each function that `fuse` takes, on torch's own samples of it."""

import functools
import re

import pytest
import torch
from torch.testing import assert_close

from singe_ops import fuse
from singe_ops._fuse.composites import COMPOSITES
from singe_ops._fuse.rules import RULES
from singe_ops._fuse.views import VIEWS
from tests.support.opinfo import opinfos
from tests.support.outcomes import outcome

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# These are random, take no tensor, or share a name with a function that is taken.
LEFT_OUT = re.compile(
    r".*(dropout|rrelu|rand|empty|masked\.|\.nuc|pad\.(re|circ)).*|to|arange|ones|zeros|full"
    "|linspace.*"
)
# Why a sample may be refused.
REFUSALS = re.compile(
    "with these arguments|decides? a size|as an index here|with max_norm|to depend on a tensor"
    "|a matrix norm other|a dim of channels|but got complex"
    "|floating-point operands for .*(loss|distance|response)"
)


@functools.cache
def fusible():
    taken = {*RULES, *VIEWS, *COMPOSITES}
    return {
        name: info
        for name, info in opinfos().items()
        if info.name.rpartition(".")[2] in taken and not LEFT_OUT.fullmatch(name)
    }


def fused_version(info):
    """Some of the table's functions are wrappers, which `fuse` would refuse for their state."""
    if info.name in ("where", "nn.functional.embedding", "T", "mT"):
        return fuse(info.op)
    function = functools.reduce(lambda x, name: getattr(x, name, None), info.name.split("."), torch)
    return fuse(function if callable(function) else getattr(torch.Tensor, info.name))


def compare(kind, dtype, most, device="cpu", **tolerances):
    """On at most `most` samples of each function. Returns how many functions had one to compare."""
    faults, compared = [], set()
    for name, info in fusible().items():
        generate = getattr(info, f"{kind}_inputs_func")
        if not generate or dtype not in info.supported_dtypes(device):
            continue
        fused, differentiates = fused_version(info), dtype == torch.float64
        # These include digamma's poles, where torch's slope is rounding noise and not infinite.
        differentiates &= (kind, name) != ("reference", "digamma")
        samples = list(generate(info, device, dtype, differentiates and info.supports_autograd))
        for sample in samples[:: -1 - len(samples) // (most + 1)]:
            if isinstance(sample.input, torch.Tensor) and sample.input.numel() > 100_000:
                continue
            expected = outcome(info.op, sample.input, *sample.args, **sample.kwargs)
            try:
                actual = outcome(fused, sample.input, *sample.args, **sample.kwargs)
                assert_close(actual, expected, equal_nan=True, **tolerances)
                compared.add(name)
            except Exception as error:
                if not REFUSALS.search(str(error)):
                    faults.append(f"{name}: {sample.summary()}: {error!r}")
    assert not faults, "\n".join(faults)
    return len(compared)


def test_values_and_gradients():
    assert compare("sample", torch.float64, most=5) > 230


def test_other_dtypes():
    assert compare("sample", torch.int64, most=1) > 160
    assert compare("sample", torch.bfloat16, most=1, rtol=0.05, atol=0.1) > 220


@pytest.mark.stress
@pytest.mark.parametrize("kind", ["sample", "reference"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool])
def test_many_more_samples(kind, dtype):
    assert compare(kind, dtype, most=100) > 50


@pytest.mark.stress
@pytest.mark.cuda
def test_the_kernels():
    assert compare("sample", torch.float64, most=1, device="cuda") > 220


def test_what_torch_refuses_is_refused():
    accepted, count = [], 0
    for name, info in fusible().items():
        for error in info.error_inputs_func(info, "cpu") if info.error_inputs_func else ():
            sample, count = error.sample_input, count + 1
            try:
                fused_version(info)(sample.input, *sample.args, **sample.kwargs)
            except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
                continue
            accepted.append(f"{name}: {error.error_regex}")
    assert count > 200
    # A number for a tensor, the value of a 0-d tensor, and what `fuse` allows of any `out`.
    allowed = (
        "(clamp_m..|__rdiv__): $|masked_fill: .*overflow|gather: .*out tensor|cat: .*written-to"
        "|nn.functional.group_norm: .*greater than 0"  # empty, which older versions of torch take
    )
    assert [fault for fault in accepted if not re.match(allowed, fault)] == []
