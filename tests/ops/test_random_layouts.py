"""Hypothesis looks for a shape, strides and offset that the directed cases lack."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from tests.support import values
from tests.support.compare import assert_same_bits
from tests.support.dtypes import ONE_OF_EACH_SIZE
from tests.support.guard import assert_guard_intact, guarded
from tests.support.tensors import Maker
from tests.table import Sample, movement, op_named

# Nearly every example is a new kernel.
EXAMPLES = {"portable": 100, "emulator": 16, "cuda": 20}

element_dtypes = st.sampled_from(ONE_OF_EACH_SIZE)


@st.composite
def shapes(draw, rank=None, shortest=0):
    """Mostly small dims, and one that may be long enough for packs and for several blocks."""
    rank = draw(st.integers(1, 5)) if rank is None else rank
    shape = draw(st.lists(st.integers(1, 5), min_size=rank, max_size=rank))
    long = st.sampled_from([7, 8, 16, 31, 64, 131, 256, 269, shortest])
    shape[draw(st.integers(0, rank - 1))] = draw(long)
    return tuple(shape)


@st.composite
def layouts(draw, rank, writable=False):
    """Dims in any order, each perhaps stepped, cut from a longer one or, in an input, repeated."""
    order = draw(st.just(range(rank)[::-1]) | st.permutations(range(rank)))
    steps = [1, 1, 1, 1, 2] if writable else [1, 1, 1, 1, 2, 0]
    dims = [(draw(st.sampled_from(steps)), draw(st.sampled_from([0, 0, 1, 8]))) for _ in order]
    offset = draw(st.sampled_from([0, 1, 2, 3, 4, 8, 15]))

    def layout(shape):
        strides, stride = [0] * rank, 1
        for dim, (step, gap) in zip(order, dims, strict=True):
            strides[dim] = stride * step
            stride *= max(shape[dim] * step, 1) + gap
        return tuple(strides), offset

    return layout


def tensor(draw, make, shape, **options):
    return make(shape, draw(layouts(len(shape))), **options)


def broadcastable(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)


def mover(draw):
    return Maker(draw(element_dtypes), values.any_bits)


def permute(draw):
    shape = draw(shapes())
    dims = draw(st.permutations(range(len(shape))))
    return "permute", Sample(tensor(draw, mover(draw), shape), dims)


def large_permute(draw):
    """Over the 64 KB at which tiles start."""
    make = mover(draw)
    shape = list(draw(shapes(rank=draw(st.integers(1, 3)), shortest=3)))
    rows = 70000 // (torch.Size(shape).numel() * make.dtype.itemsize) + draw(st.integers(2, 9))
    shape.insert(draw(st.integers(0, len(shape))), rows)
    dims = draw(st.permutations(range(len(shape))))
    return "permute", Sample(tensor(draw, make, shape), dims)


def concat(draw):
    make, shape = mover(draw), draw(shapes())
    dim = draw(st.integers(0, len(shape) - 1))
    extents = draw(st.lists(st.sampled_from([1, 0, 2, 3, 16, shape[dim]]), min_size=2, max_size=5))
    pieces = [tensor(draw, make, (*shape[:dim], n, *shape[dim + 1 :])) for n in extents]
    return "concat", Sample(pieces, dim)


def repeat_kv(draw):
    x = tensor(draw, mover(draw), draw(shapes(rank=4)))
    return "repeat_kv", Sample(x, draw(st.integers(1, 8)))


def pad(draw):
    mode, shape = draw(st.sampled_from(movement.PAD_MODES)), draw(shapes(shortest=2))
    amounts = []
    for size in shape[::-1][: draw(st.integers(1, len(shape)))]:
        crop = (size - 1) // 3  # small enough for every mode
        amounts += [draw(st.integers(-crop, min(size - 1 - crop, 20))) for _ in range(2)]
    return f"pad_{mode}", Sample(tensor(draw, mover(draw), shape), amounts, mode)


def select(draw):
    """Three operands of different element sizes, each with its own broadcast."""
    make, shape = Maker(), draw(shapes())
    kinds = st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.float64])
    cond = tensor(draw, make, broadcastable(draw, shape), dtype=torch.bool)
    a = tensor(draw, make, shape, dtype=draw(kinds))
    b = tensor(draw, make, broadcastable(draw, shape), dtype=draw(kinds))
    return "where", Sample(cond, a, b)


def reduce(draw):
    """Of integers, so that the order of additions cannot hide a lost element."""
    make = Maker(draw(st.sampled_from([torch.int8, torch.int16, torch.int64])))
    shape = draw(shapes())
    dims = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    return "sum", Sample(tensor(draw, make, shape), dims, draw(st.booleans()))


def search(draw):
    shape = draw(shapes(shortest=1))
    dim = draw(st.none() | st.integers(0, len(shape) - 1))
    return "argmax", Sample(tensor(draw, Maker(torch.bfloat16, values.few), shape), dim)


@pytest.mark.parametrize(
    "draw_call", [permute, large_permute, concat, repeat_kv, pad, select, reduce, search]
)
def test_any_layout_in_and_out(draw_call, backend, device):
    @hypothesis.settings(max_examples=EXAMPLES[backend])
    @hypothesis.given(st.data())
    def check(data):
        label, sample = draw_call(data.draw)
        op = op_named(label)
        (expected,) = op.expected(sample)
        layout = data.draw(layouts(expected.dim(), writable=True))
        out = guarded(expected.shape, expected.dtype, device, layout)
        hypothesis.note(f"{op}{sample} into {Sample(out)}")
        sample.to(device).apply(op.function, out=out)
        assert_same_bits(out, expected)
        assert_guard_intact(out)

    check()
