"""Nothing is kept for each call, each shape or each number."""

import gc
import random
import sys

import pytest
import torch

import singe_ops
from singe_ops import _native
from tests.support.backends import on
from tests.support.heap import malloc_bytes

# The least that malloc hands out is 32 bytes, so that much from one op in a dozen is too much.
ALLOWED_GROWTH = {
    "malloc bytes": 2 << 20,
    "Python blocks": 2000,
    "kernels": 16,  # rare variants; each holds GPU memory that torch does not count
    "GPU bytes in use": 0,
    "GPU bytes reserved": 8 << 20,  # a few segments, for fragmentation
}
KERNEL_BYTES = 256 << 10  # on the host: its image, and the driver's copies
MOST_ROWS, MOST_COLUMNS = 32, 2048


def usage(device):
    gc.collect()
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
    return {
        "malloc bytes": malloc_bytes(),
        "Python blocks": sys.getallocatedblocks(),
        "kernels": sum(_native.kernel_counts()),
        "GPU bytes in use": torch.cuda.memory_allocated() if on_gpu else 0,
        "GPU bytes reserved": torch.cuda.memory_reserved() if on_gpu else 0,
    }


@singe_ops.fuse
def blend(a, b, weight):
    return a * weight + b * (1 - weight)


def usual_calls(x, number):
    rows, columns = x.shape
    heads = x[None, None]
    return [
        singe_ops.add(x, number),
        singe_ops.pow(x, number),
        singe_ops.concat([x, x], 1),
        singe_ops.transpose(x),
        singe_ops.pad(x, (1, rows), value=number),
        singe_ops.slice(x, (1, 0), (rows - 1, columns)),
        singe_ops.repeat_kv(heads, 2),
        singe_ops.sum(x),
        singe_ops.argmax(x, 1),
        singe_ops.rms_norm(x, None, number),
        singe_ops.masked_softmax(x, None, number),
        blend(x, x, number),
    ]


def slow_calls(x, number):
    """A graph that is run, one that is dropped, and an error."""
    x = x.detach().requires_grad_()
    torch.autograd.grad(singe_ops.sum(blend(x, x, number)), x)
    singe_ops.rms_norm(x, None, number)
    with pytest.raises(RuntimeError, match="broadcast"):
        singe_ops.add(x, x.new_empty(x.shape[1] + 1))


def make_calls(count, storage, dice):
    """On shapes and strides that hardly ever repeat."""
    made = 0
    while made < count:
        shape = dice.randint(4, MOST_ROWS), dice.randint(64, MOST_COLUMNS)
        x = storage.as_strided(shape, (shape[1] + dice.randint(1, 64), 1))
        number = dice.uniform(0.1, 0.9)
        made += len(usual_calls(x, number))
        if dice.random() < 0.05:
            slow_calls(x, number)


@pytest.mark.stress
@on("portable", "cuda")
def test_a_million_calls_leave_memory_flat(device):
    storage, dice = torch.rand(MOST_ROWS * (MOST_COLUMNS + 64), device=device), random.Random(0)
    make_calls(150_000, storage, dice)  # fills the caches
    before = usage(device)
    make_calls(850_000, storage, dice)
    growth = {name: amount - before[name] for name, amount in usage(device).items()}
    growth["malloc bytes"] -= growth["kernels"] * KERNEL_BYTES
    assert all(growth[name] <= most for name, most in ALLOWED_GROWTH.items()), growth
