"""A call that runs out of GPU memory raises torch's error, and leaves all as it was."""

import contextlib
import gc

import pytest
import torch

import singe_ops
from tests.support.guard import assert_unwritten, guarded

pytestmark = pytest.mark.cuda

COUNT = 1 << 20


@contextlib.contextmanager
def no_room_for(size):
    """Forbids this process more memory, and takes each free block of `size` bytes that it has."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    taken = []
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_no_room_for_the_result():
    x = torch.ones(COUNT, device="cuda")
    with no_room_for(x.nbytes), pytest.raises(torch.OutOfMemoryError):
        singe_ops.add(x, x)
    assert (singe_ops.add(x, x) == 2).all()


def test_no_room_for_the_workspace():
    x, out = torch.ones(COUNT, device="cuda"), guarded((), torch.float32, "cuda")
    workspace_bytes = singe_ops.plan("sum", x).workspace_bytes
    assert workspace_bytes > 0
    with no_room_for(workspace_bytes), pytest.raises(torch.OutOfMemoryError):
        singe_ops.sum(x, out=out)
    assert_unwritten(out)
    assert singe_ops.sum(x, out=out).item() == COUNT


def test_a_result_that_had_room_is_freed_when_the_next_has_none():
    q = torch.ones(1, 1, 1, 8, device="cuda")
    k, cos, sin = q.expand(1, COUNT, 1, 8), q[0], torch.zeros_like(q[0])
    with no_room_for(k.nbytes):
        before = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError):
            singe_ops.rope(q, k, cos, sin)
        assert torch.cuda.memory_allocated() == before
    assert all((turned == 1).all() for turned in singe_ops.rope(q, k, cos, sin))
