"""Random programs, against the same function unfused."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from singe_ops import fuse
from tests.support.outcomes import assert_like_unfused, outcome
from tests.support.random_functions import random_function

# Each is bounded or grows slowly, so that a long chain stays well conditioned.
SMOOTH = [
    lambda a, b, n: a + b,
    lambda a, b, n: torch.sub(a, b, alpha=n),
    lambda a, b, n: a.tanh() * b,
    lambda a, b, n: a / (b.square() + 1),
    lambda a, b, n: torch.lerp(a, b, n / 4),
    lambda a, b, n: torch.logaddexp(a, b),
    lambda a, b, n: torch.hypot(a, b.sigmoid() + 1),
    lambda a, b, n: torch.atan2(a, b.cos() + 2),
    lambda a, b, n: (a.sin() + 2) ** b.erf(),
    lambda a, b, n: (a * a + 1).sqrt().log() - (b * b + 2).rsqrt(),
    lambda a, b, n: F.silu(a) + F.gelu(b, approximate="tanh"),
    lambda a, b, n: a.cos().expm1() * (1 - n**2) + F.gelu(b),
    lambda a, b, n: torch.where(a > 0.37, a, b * n),
    lambda a, b, n: torch.addcmul(a, b.clamp(-0.93, 0.81), a.tanh(), value=n),
]
ENDINGS = [
    lambda x: x,
    lambda x: x.sum(),
    lambda x: x.mean(-1, keepdim=True),
    lambda x: x.logsumexp(0),
    lambda x: torch.linalg.vector_norm(x.exp(), 3, -1),
]
# On small whole numbers, these are exact in every dtype.
EXACT = [
    lambda a, b, n: (a + b) % 5,
    lambda a, b, n: (a * b).clamp(max=7),
    lambda a, b, n: torch.maximum(a, b),
    lambda a, b, n: torch.where(a > b, a, n),
    lambda a, b, n: torch.where(a != 1, a, b),
    lambda a, b, n: a * n // 3,
    lambda a, b, n: a.to(b.dtype),
    lambda a, b, n: a.masked_fill(b == 2, 1),
    lambda a, b, n: (a.int() ^ b.long()) & 3,
]
DTYPES = [
    torch.uint8,
    torch.int16,
    torch.int64,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
]
SHAPES = st.sampled_from([(), (5,), (4, 1), (4, 5), (3, 1, 5), (3, 4, 5)])


def programs(operations):
    """Lists of an operation and where, counting back, its two arguments are."""
    step = st.tuples(st.sampled_from(operations), st.integers(1, 3), st.integers(1, 3))
    return st.lists(step, min_size=2, max_size=10)


def function_of(program, ending=ENDINGS[0]):
    def function(tensors, n):
        values = list(tensors)
        for operation, first, second in program:
            values.append(operation(values[-first], values[-second], n))
        return ending(values[-1]), values[-2]

    return function


def scattered(values):
    """The same values in another layout."""
    return values.mT.contiguous().mT if values.dim() == 2 else values


def run_examples(backend, test):
    # Each example is several new kernels, which the emulator takes long to compile.
    settings(max_examples={"portable": 100, "emulator": 10, "cuda": 4}[backend])(test)()


def test_values_and_gradients(backend, device):
    @given(programs(SMOOTH), st.sampled_from(ENDINGS), st.tuples(SHAPES, SHAPES, SHAPES))
    def test(program, ending, shapes):
        tensors = [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]
        tensors = [scattered(tensor).requires_grad_() for tensor in tensors]
        function = function_of(program, ending)
        results = fuse(function)(tensors, 0.75), function(tensors, 0.75)
        assert_close(*results)
        seeds = [torch.randn_like(result) for result in results[1]]
        assert_close(
            *(torch.autograd.grad(y, tensors, seeds, materialize_grads=True) for y in results)
        )

    run_examples(backend, test)


def test_promotion(backend, device):
    operand = st.tuples(SHAPES, st.sampled_from(DTYPES))

    @given(programs(EXACT), st.tuples(operand, operand, operand), st.sampled_from([2, 2.0]))
    def test(program, operands, n):
        tensors = [
            scattered(torch.randint(6, shape, dtype=dtype, device=device))
            for shape, dtype in operands
        ]
        function = function_of(program)
        assert_close(fuse(function)(tensors, n), function(tensors, n), rtol=0, atol=0)

    run_examples(backend, test)


def check_random_function(seed, updates, device):
    function, shapes = random_function(seed, updates)
    args = [scattered(torch.randn(shape, dtype=torch.float64, device=device)) for shape in shapes]
    try:
        assert_like_unfused(function, *args, msg=lambda text: f"seed {seed}: {text}")
    except RuntimeError as error:
        # Torch's own backward pass may need a tensor that was then updated.
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            outcome(function, *(x.requires_grad_() for x in args))
        assert updates and "modified by an inplace" in str(error)


@pytest.mark.parametrize("updates", [False, True])
def test_views_joins_and_reductions(updates, backend, device):
    for seed in range({"portable": 100, "emulator": 2, "cuda": 12}[backend]):
        check_random_function(seed, updates, device)


@pytest.mark.stress
@pytest.mark.parametrize("updates", [False, True])
def test_many_more_of_them(updates):
    for seed in range(100, 3000):
        check_random_function(seed, updates, "cpu")
