"""A call hands all of its kernels to the compiler before it launches the first."""

import ctypes

import pytest
import torch

import singe_ops
from tests import emulator
from tests.support.backends import on


def norm_gradients():
    x, weight = torch.randn(40, 64, requires_grad=True), torch.randn(64, requires_grad=True)
    ours, theirs = singe_ops.rms_norm(x, weight, 1e-6), torch.rms_norm(x, [64], weight, 1e-6)
    incoming = torch.randn(40, 64)
    expected = torch.autograd.grad(theirs, (x, weight), incoming)
    return lambda: torch.autograd.grad(ours, (x, weight), incoming), expected


def updates_of_two_shapes():
    """Launches that ran while they were only being listed would update twice."""

    def update(a, b):
        return a.add_(1), b.mul_(3)

    a, b = torch.randn(8), torch.randn(16)
    return lambda: singe_ops.fuse(update)(a, b), (a + 1, b * 3)


def pad_in_parts():
    x = torch.randn(384, 384).t()
    return lambda: singe_ops.pad(x, (1, 1)), torch.nn.functional.pad(x, (1, 1))


@on("emulator")
@pytest.mark.parametrize("case", [norm_gradients, updates_of_two_shapes, pad_in_parts])
def test_kernels_are_compiled_before_the_first_launch(case, device, monkeypatch):
    call, expected = case()
    machine, compiled_first, launched = emulator._machine(), set(), []
    emulate = machine.emulated_launch

    def record(kernel, launch, *grid):
        source = ctypes.cast(launch, ctypes.POINTER(ctypes.c_char_p))[0]
        if ctypes.cast(launch, ctypes.POINTER(ctypes.c_int64))[2] > 0:  # blocks
            launched.append(source)
        elif not launched:
            compiled_first.add(source)
        return emulate(kernel, launch, *grid)

    monkeypatch.setattr(machine, "emulated_launch", record)
    torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-4)
    assert len(compiled_first) > 1
    assert set(launched) == compiled_first
