"""The kernels of a decoding step, beside the same steps in float64."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import singe_ops
from singe_ops._ops.matvec import MOST_VECTORS, Norm, project, project_by_experts, rope_append
from tests.support.backends import backend_param, on
from tests.support.guard import assert_guard_intact, guarded

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def normed(x, norm):
    if norm is None:
        return x.double()
    return F.rms_norm(x.double(), x.shape[-1:], norm.weight.double() + norm.offset, norm.eps)


def reference(x, weights, biases, norm=None, gate=None, residual=None, dtype=None):
    x = normed(x, norm)
    products = [
        x @ w.double().T + (0 if b is None else b) for w, b in zip(weights, biases, strict=True)
    ]
    result = ACTIVATIONS[gate](products[0]) * products[1] if gate else torch.cat(products, 1)
    return result if residual is None else result + residual


def assert_near(actual, expected, dtype):
    tolerance = torch.finfo(dtype).eps * (3 if dtype.itemsize == 2 else 64)
    assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance * 2)


SANITIZED_SEEDS = 16


def seeds(**counts):
    cases = [
        backend_param(
            name, seed, id=str(seed), marks=[pytest.mark.sanitize] * (seed < SANITIZED_SEEDS)
        )
        for name, count in counts.items()
        for seed in range(count)
    ]
    return pytest.mark.parametrize(("backend", "seed"), cases)


@seeds(portable=30, emulator=12, cuda=150)
def test_random_projections(seed, backend, device):
    draw, dtype = random.Random(seed), DTYPES[seed % 3]
    most_rows, most_columns = (
        (9000, 9000) if backend == "cuda" else (40, 700 if dtype.itemsize == 4 else 2500)
    )
    batch = draw.choice([1, 1, 1, 2, 2, 3, 8, 11, 16, 17])
    if seed < SANITIZED_SEEDS:  # More vectors go to cuBLAS, in whose call racecheck aborts.
        batch = min(batch, MOST_VECTORS)
    columns = draw.choice([8, 8, 8, 1]) * draw.randint(1, most_columns // 8)
    gate = draw.choice([None, None, *ACTIVATIONS])
    counts = [draw.randint(1, most_rows) for _ in range(draw.randint(1, 3))]
    counts = counts[:1] * 2 if gate else counts

    def tensor(*shape, scale=1):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    weights = [tensor(rows, columns, scale=columns**-0.5) for rows in counts]
    if draw.random() < 0.15:
        weights[0] = weights[0].T.contiguous().T
    x = tensor(batch, columns + 1)[:, 1:] if draw.random() < 0.2 else tensor(batch, columns)
    biases = [draw.choice([None, tensor(rows)]) for rows in counts]
    options = {
        "norm": draw.choice(
            [None, Norm(tensor(columns, scale=0.3), 1e-5, draw.choice([0.0, 1.0]))]
        ),
        "gate": gate,
        "residual": draw.choice([None, tensor(batch, counts[0] if gate else sum(counts))]),
        "dtype": draw.choice([None, torch.float32]),
    }
    result = project(x, weights, biases, **options)
    assert result.dtype == (options["dtype"] or dtype)
    assert_near(result, reference(x, weights, biases, **options), dtype)


@seeds(portable=12, emulator=6, cuda=90)
def test_random_experts(seed, backend, device):
    draw, dtype = random.Random(seed), DTYPES[seed % 3]
    most_rows, most_columns = (3000, 3000) if backend == "cuda" else (40, 400)
    batch, count = draw.choice([1, 1, 2, 5, 16]), draw.randint(2, 6)
    rows, columns = draw.randint(1, most_rows), 8 * draw.randint(1, most_columns // 8)
    gate, has_own_vectors = "silu" if seed % 2 else None, seed % 4 > 1

    def tensor(*shape, scale=1):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    packed = tensor(count, rows * (2 if gate else 1), columns, scale=columns**-0.5)
    weights = (packed.mT.contiguous().mT if seed % 5 == 4 else packed).split(rows, 1)
    biases = [draw.choice([None, tensor(count, rows)]) for _ in weights]
    chosen = [count - 1, -1, *draw.choices(range(count), k=draw.randint(0, 3))]
    x = tensor(len(chosen), batch, columns) if has_own_vectors else tensor(batch, columns)
    options = {"norm": draw.choice([None, Norm(tensor(columns, scale=0.3), 1e-5)]), "gate": gate}

    experts = torch.tensor([chosen, chosen], device=device).T.contiguous()[:, 1]
    result = project_by_experts(x, experts, weights, biases, **options)
    assert result.shape == (len(chosen), batch, rows)
    for entry, expert in enumerate(chosen):
        if expert >= 0:
            own = ([p if p is None else p[expert] for p in each] for each in (weights, biases))
            expected = reference(x[entry] if has_own_vectors else x, *own, **options)
            assert_near(result[entry], expected, dtype)


@on("portable", "emulator")
def test_an_expert_past_the_stack_fails(device):
    with pytest.raises((IndexError, RuntimeError), match=r"expert|index"):
        project_by_experts(torch.ones(1, 8), torch.tensor([2]), [torch.ones(2, 3, 8)], [None])


@pytest.mark.parametrize(("batch", "families"), [(1, "matvec"), (16, "row + matvec")])
def test_the_norm_of_a_small_batch_is_in_the_same_launch(batch, families):
    x, weight = (torch.empty(n, 2048, dtype=torch.bfloat16, device="meta") for n in (batch, 512))
    step = functools.partial(project, norm=Norm(weight[0], 1e-6), gate="silu")
    assert singe_ops.plan(step, x, [weight, weight], [None, None]).family == families


@pytest.mark.parametrize(
    ("weights", "biases", "message"),
    [
        ([torch.ones(3, 7)], [None], "a weight of shape"),
        ([torch.ones(3, 8)], [torch.ones(4)], "a bias of shape"),
        ([torch.ones(3, 8).half()], [None], "weights and biases of float32"),
        ([torch.ones(3, 8)] * 4, [None] * 4, "1 to 3 weights"),
    ],
)
def test_bad_weights(weights, biases, message):
    with pytest.raises(RuntimeError, match=message):
        project(torch.ones(2, 8), weights, biases)


def turned_as_complex(x, cos, sin, interleaved):
    pairs = torch.arange(cos.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    z = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos, sin)[:, None]
    x = x.clone()
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


@seeds(portable=10, emulator=5, cuda=40)
def test_random_appends(seed, device):
    draw, dtype = random.Random(seed), DTYPES[seed % 3]
    batch, size = draw.randint(1, 3), draw.choice([2, 30, 64, 80, 128, 256])
    projected = torch.randn(batch, 7, 1, size, device=device).to(dtype)
    q, k, v = projected.split([3, 2, 2], 1)
    pairs = [size // 2, draw.randint(1, size // 2), size // 2, 0, size // 4][seed % 5]
    interleaved = seed % 4 in (1, 2)
    cos, sin = torch.randn(2, draw.choice([1, batch]), 1, pairs, device=device)
    caches = [guarded((batch, 2, 5, size), dtype, device) for _ in range(2)]
    norms = [
        draw.choice([None, Norm(torch.randn(size, device=device).to(dtype) / 4, 1e-3, 1.0)])
        for _ in "qk"
    ]
    lengths = torch.full((batch,), 1 + seed % 5, device=device)

    turned = rope_append(
        q,
        k,
        v,
        cos,
        sin,
        *caches,
        lengths,
        q_norm=norms[0],
        k_norm=norms[1],
        interleaved=interleaved,
    )
    expected = [
        turned_as_complex(normed(x, norm), cos, sin, interleaved).cpu()
        for x, norm in zip((q, k), norms, strict=True)
    ]
    written = [cache[:, :, seed % 5, None] for cache in caches]
    assert_near(turned.cpu(), expected[0], dtype)
    assert_near(written[0].cpu(), expected[1], dtype)
    assert torch.equal(written[1], v)
    for token in written:
        assert_guard_intact(token)


@on("portable", "emulator")
@pytest.mark.parametrize("length", [0, 6])
def test_an_append_outside_the_cache_fails(length, device):
    token, table = torch.ones(1, 1, 1, 4), torch.ones(1, 1, 2)
    with pytest.raises((IndexError, RuntimeError), match="length"):
        rope_append(
            token, token, token, table, table, *torch.zeros(2, 1, 1, 5, 4), torch.tensor([length])
        )
