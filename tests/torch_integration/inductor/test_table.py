"""Every op through Inductor itself, dissolved and kept."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from tests.support.backends import on
from tests.support.compare import about, assert_same_strides
from tests.table import OPS
from tests.table.leaves import needing_gradients, without_nans
from tests.torch_integration.inductor.support import (
    ALWAYS_STAY,
    all_at_once,
    arguments_of,
    outcomes,
    singe_ops_in,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")

PARTS = 6

each_part = pytest.mark.parametrize(
    "ops", [OPS[part::PARTS] for part in range(PARTS)], ids=range(PARTS)
)


@pytest.fixture(params=[False, True], ids=["dissolved", "kept"])
def keeps(request, monkeypatch):
    monkeypatch.setenv("SINGE_KEEP_OPS", str(int(request.param)))
    return request.param


def samples_on(device, ops):
    return [needing_gradients(op, without_nans(op.samples()[0]).to(device)) for op in ops]


def assert_close(ops, actual, expected):
    """Inductor's division and sums round otherwise than the kernels'."""
    for op, ours, theirs in zip(ops, actual, expected, strict=True):
        with about(op):
            torch.testing.assert_close(ours, theirs, check_device=False, equal_nan=True)


def step(function, ops, samples):
    """The outcome of each op, and the gradients of its inputs."""
    results = outcomes(ops, samples, function(arguments_of(samples)))
    moving = [result for outcome in results for result in outcome if result.requires_grad]
    weights = [torch.linspace(1, 2, y.numel(), device=y.device).view_as(y).to(y) for y in moving]
    torch.autograd.backward(moving, weights)
    return results, [[tensor.grad for tensor in sample.tensors] for sample in samples]


def check_step(ops, device, results, gradients):
    expected = [op.expected(sample) for op, sample in zip(ops, samples_on("cpu", ops), strict=True)]
    assert_close(ops, results, expected)
    for ours, theirs in zip(sum(results, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert_same_strides(ours, theirs)
    assert_close(ops, gradients, step(all_at_once(ops), ops, samples_on(device, ops))[1])


@on("portable", "cuda")
@each_part
def test_forward_and_backward_with_dynamic_shapes(ops, keeps, device):
    compiled = torch.compile(all_at_once(ops), fullgraph=True, dynamic=True)
    (results, gradients), codes = run_and_get_code(step, compiled, ops, samples_on(device, ops))
    check_step(ops, device, results, gradients)
    called = set(singe_ops_in(codes))
    if keeps:
        assert called >= {op.name for op in ops if not op.updates}
    else:
        # Extremes stay with the programs of their gradients.
        extremes = called & {"amax", "amin", "vector_norm"}
        assert called - extremes <= {*ALWAYS_STAY, *["fused"] * bool(extremes)}


@pytest.mark.cuda
@each_part
def test_cuda_graphs_replay(ops, keeps):
    # CUDA graphs are left out wherever an input is written, unless its address is fixed.
    ops = [op for op in ops if not op.updates]
    compiled = torch.compile(all_at_once(ops), fullgraph=True, mode="reduce-overhead")
    counters.clear()
    for _ in range(4):  # a warm-up, a capture, and replays
        torch.compiler.cudagraph_mark_step_begin()
        check_step(ops, "cuda", *step(compiled, ops, samples_on("cuda", ops)))
    assert counters["inductor"]["cudagraph_skips"] == 0
