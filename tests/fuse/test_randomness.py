"""Random numbers: their distribution, and when they repeat. Bounds are five standard errors."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from singe_ops import fuse, plan

COUNT = 1 << 16
ERROR = 5 / math.sqrt(COUNT)
drop = fuse(lambda x, p=0.5: F.dropout(x, p))


def distance_from_uniform(values):
    """Kolmogorov's statistic."""
    ordered = values.flatten().double().cpu().sort().values
    return (ordered - torch.linspace(0, 1, len(ordered))).abs().max()


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].abs()


def test_the_hash_is_splitmix64(device):
    x = torch.empty(2, 3, dtype=torch.float64, device=device)
    seed, expected = torch.randint(2**62, (), device=device).item(), []
    for position in range(6):
        state = (seed + position) * 0x9E3779B97F4A7C15 % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(((state ^ state >> 31) >> 11) / 2**53)
    torch.manual_seed(0)
    assert fuse(torch.rand_like)(x).flatten().tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_distributions(dtype, device):
    x = torch.empty(256, 256, dtype=dtype, device=device)
    uniform, normal = fuse(lambda x: (torch.rand_like(x), torch.randn_like(x)))(x)
    assert uniform.dtype == normal.dtype == dtype and 0 <= uniform.min() <= uniform.max() < 1
    assert distance_from_uniform(uniform) < ERROR / 2
    assert distance_from_uniform(torch.special.ndtr(normal.double())) < ERROR / 2


def test_draws_neighbours_and_calls_are_independent():
    fused, x = fuse(lambda x: (torch.rand_like(x), torch.rand(x.shape))), torch.empty(256, 256)
    (first, second), (later, _) = fused(x), fused(x)
    for other in (second, later, first.roll(1, 0), first.roll(1, 1), first.T.roll(1, 0)):
        assert correlation(first, other) < ERROR


def test_the_seed_decides_and_the_layout_does_not(device):
    def masked(seed, x):
        torch.manual_seed(seed)
        return drop(x)

    x = torch.ones(16, 16, device=device)
    assert torch.equal(masked(1, x), masked(1, x.T))
    assert not torch.equal(masked(1, x), masked(2, x))


def test_dropout_recomputes_its_mask(device):
    x, saved = torch.ones(256, 256, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        y = drop(x, 0.25)
    assert_close(y.unique(), torch.tensor([0, 4 / 3], device=device))
    assert abs((y == 0).double().mean() - 0.25) < ERROR / 2
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert all(one.ndim == 0 or one.data_ptr() == x.data_ptr() for one in saved)


def test_every_use_sees_one_mask():
    def function(x):
        y = F.dropout(x)
        return y.T + 0, y[1:] + 0, y.view(-1) * 1, y.sum(0), y

    *views, y = fuse(function)(torch.ones(8, 16))
    assert_close(views, [y.T, y[1:], y.view(-1), y.sum(0)])


def test_dropout_that_does_nothing_or_all():
    x, module = torch.ones(64), fuse(torch.nn.Dropout())
    assert drop(x, 0.0) is x and not drop(x, 1.0).any()
    assert module.eval()(x) is x and not module.train()(x).all()
    with pytest.raises(ValueError, match="probability"):
        drop(x, 1.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout1d(x, 0.3),
        lambda x: F.dropout2d(x[..., None], 0.3)[..., 0],
        lambda x: F.dropout3d(x[..., None, None], 0.3)[..., 0, 0],
        lambda x: F.alpha_dropout(x, 0.3, training=True),
        lambda x: F.feature_alpha_dropout(x, 0.3, training=True),
        lambda x: F.rrelu(x - 1, training=True),
        lambda x: F.gumbel_softmax(x, tau=0.7),
        lambda x: F.gumbel_softmax(x, hard=True),
    ],
)
def test_moments_are_torchs(function):
    def moments(y):
        rows = y.view(-1, 2)
        return rows.mean(0), rows.T.cov()

    x = torch.tensor([0.5, -0.25]).repeat(256, 256, 1)
    assert_close(moments(fuse(function)(x)), moments(function(x)), rtol=0, atol=ERROR)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_mask(use_reentrant, device):
    x = torch.ones(16, 16, device=device, requires_grad=True)
    y = checkpoint(drop, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y) and not y.all()


@pytest.mark.cuda
def test_each_replay_of_a_graph_draws_again():
    x, graph = torch.ones(256, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = drop(x)
    masks = set()
    for _ in range(3):
        graph.replay()
        masks.add(tuple(y.tolist()))
    assert len(masks) == 3


def test_vmap_has_its_say():
    x = torch.ones(2, 64)
    assert torch.equal(*torch.vmap(drop, randomness="same")(x))
    assert not torch.equal(*torch.vmap(drop, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(drop)(x)


def test_a_plan_draws_nothing():
    state = torch.get_rng_state()
    assert len(plan(drop, torch.ones(8, 8)).launches) == 1
    assert torch.equal(torch.get_rng_state(), state)
