"""The ops that torch has too, on the inputs with which torch tests its own."""

import pytest
import torch

from tests.support.backends import share
from tests.support.compare import about, assert_same_strides
from tests.support.dtypes import computed_in
from tests.support.opinfo import opinfos
from tests.support.tensors import on_cpu
from tests.table import Sample, op_named

# One process imports torch's table, and not all of them.
pytestmark = pytest.mark.xdist_group("opinfo")

# torch's name for each row of the table.
RENAMED = {
    "concat": "cat",
    "div": "div.no_rounding_mode",
    "div_trunc": "div.trunc_rounding",
    "div_floor": "div.floor_rounding",
    "pad_constant": "nn.functional.pad.constant",
    "pad_reflect": "nn.functional.pad.reflect",
    "pad_replicate": "nn.functional.pad.replicate",
    "pad_circular": "nn.functional.pad.circular",
    "vector_norm_2": "linalg.vector_norm",
}
SAME_NAME = """
    permute transpose add sub mul pow hypot atan2 logaddexp xlogy copysign maximum minimum fmod
    remainder lerp clamp eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift where masked_fill sum mean prod nansum amax amin all any logsumexp argmax
    argmin softmax log_softmax
"""
NAMES = RENAMED | {name: name for name in SAME_NAME.split()}
each_label = pytest.mark.parametrize("label", NAMES)

# singe's are contiguous, where torch returns a view or, on the CPU, keeps channels_last.
OWN_STRIDES = ("permute", "transpose", "pad_reflect", "pad_replicate", "pad_circular")


def as_sample(label, given):
    args = (given.input, *given.args)
    if label == "where":  # torch's table puts the condition second
        args = (args[1], args[0], *args[2:])
    return Sample(*args, **given.kwargs)


def torch_result(label, sample):
    return sample.apply(torch.where if label == "where" else opinfos()[NAMES[label]].op)


def check(label, sample, device):
    expected = torch_result(label, sample)
    with about(sample):
        actual = on_cpu(sample.to(device).apply(op_named(label).function))
        torch.testing.assert_close(actual, expected, equal_nan=True)
        # On the CPU, torch first copies an operand of another dtype, which changes its strides.
        if label not in OWN_STRIDES and len({x.dtype for x in sample.tensors}) == 1:
            assert_same_strides(actual, expected)


def dtypes_of(label):
    """torch rounds halves more than once, so the table's reference judges those."""
    theirs = opinfos()[NAMES[label]].supported_dtypes("cpu")
    return [d for d in op_named(label).dtypes if d in theirs and computed_in(d) == d]


def samples_of(label, kind, dtype):
    """Straight from torch's generator, since the methods around it inspect the stack each time."""
    info = opinfos()[NAMES[label]]
    generate = getattr(info, f"{kind}_inputs_func") or info.sample_inputs_func
    samples = (as_sample(label, given) for given in generate(info, "cpu", dtype, False))
    return [sample for sample in samples if is_supported(sample)]


def is_supported(sample):
    """singe needs a tensor among the operands, and does not multiply complex numbers."""
    scales_complex = "alpha" in sample.kwargs and sample.tensors[0].is_complex()
    return bool(sample.tensors) and not scales_complex


@each_label
def test_sample_inputs(label, backend, device):
    for dtype in share(dtypes_of(label), backend, label, emulator=1, cuda=1):
        samples = samples_of(label, "sample", dtype)
        for sample in share(samples, backend, label, emulator=1, cuda=3):
            check(label, sample, device)


@each_label
def test_reference_inputs(label):
    """Those of a million elements are left out: they are random, and slow to compare."""
    for dtype in [d for d in dtypes_of(label) if d in (torch.float32, torch.int64)]:
        for sample in samples_of(label, "reference", dtype):
            if all(tensor.numel() < 100_000 for tensor in sample.tensors):
                check(label, sample, "cpu")


def is_allowed(label, error):
    """Whether singe takes this input on purpose."""
    operands = (error.sample_input.input, *error.sample_input.args)
    if label == "masked_fill":  # a tensor value is not read on the host, so it is not checked
        return "overflow" in error.error_regex and torch.is_tensor(operands[2])
    # Either operand of any binary op may be a number.
    return error.error_regex == "" and sum(map(torch.is_tensor, operands)) == 1


def test_error_inputs():
    errors = [
        (label, error)
        for label, name in NAMES.items()
        if opinfos()[name].error_inputs_func
        for error in opinfos()[name].error_inputs("cpu")
        if not is_allowed(label, error)
    ]
    assert len(errors) > 50
    unlike_torch = []
    for label, error in errors:
        sample = as_sample(label, error.sample_input)
        try:
            outcome = sample.apply(op_named(label).function)
        except Exception as raised:
            outcome = raised
        # A wrong Python type is a RuntimeError to all of `torch.ops`.
        unparsed = error.error_type is TypeError and "Expected a value of type" in str(outcome)
        wanted = RuntimeError if unparsed else error.error_type
        if not isinstance(outcome, wanted):
            unlike_torch.append(f"{label}{sample} gave {outcome!r}, not {wanted}")
    assert not unlike_torch, "\n".join(unlike_torch)


def test_the_import_leaves_backend_flags_settable():
    opinfos()
    assert not torch.backends.flags_frozen()
