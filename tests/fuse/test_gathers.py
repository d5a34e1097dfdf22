"""Indexing by tensors, and the losses that pick a class."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from singe_ops import fuse, plan
from tests.support.outcomes import assert_like_unfused, outcome


def mixture(x, i, w):
    return (x[i] * w[..., None]).sum(1)


def test_the_gradients_of_repeated_indices_add_up(device):
    x, w = torch.randn(5, 16, device=device), torch.randn(6, 3, device=device)
    i = torch.randint(-5, 5, (6, 3), device=device)
    assert_like_unfused(mixture, x, i, w)
    assert len(plan(fuse(mixture), x, i, w).launches) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[:, i],
        lambda x, i: x[..., i[0, 0]],
        lambda x, i: x[i[0, 0], :, i],
        lambda x, i: x[None, i[1], i[0, 0], i[2]],
        lambda x, i: x[i[1], None, i[0, 0], i[2]],
        lambda x, i: x[i[0, 0], :, i[0, 1]].clone().add_(1),
        lambda x, i: x[1, None, i, 1:],
        lambda x, i: x[i, i[0] - 1],
        lambda x, i: x[i, :, -i],
        lambda x, i: x[:, i, 0, None][..., 0],
        lambda x, i: x[torch.arange(2, device=x.device), :, i[0]],
        lambda x, i: (x.sin() * x[0, 0])[i.int()],
        lambda x, i: x.sum(1)[i] + x[i].amax(2),
        lambda x, i: x.log_softmax(-1).gather(-1, i[None, :3]),
        lambda x, i: F.embedding(i, x[0], padding_idx=1),
        lambda x, i: x.mul_(x[i[:, 0]]),
        lambda x, i: x[[2, -1, 2]],
        lambda x, i: x[[1]].add_(1),
        lambda x, i: x[:, []],
        lambda x, i: x.sin()[..., (4, 0)] * 2,
        lambda x, i: x[[[0], [3]], 1, [1, 1, 1]],
        lambda x, i: x[[0, x.shape[0] - 1], :, i],
        lambda x, i: x[range(len(x)), i[:, 0]],
        lambda x, i: x[:, :, range(4, 0, -3)] + x[:, :, range(2, 0)].sum(),
    ],
)
def test_indexing(function):
    assert_like_unfused(function, torch.randn(4, 3, 5), torch.randint(3, (4, 2)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i].add_(1),
        lambda x, i: x[:, i][1:].zero_(),
        lambda x, i: x[i][i][None] * x.add_(1),
    ],
)
def test_a_0d_index_gives_a_view_in_torch_so_an_update_is_refused(function):
    x = torch.ones(3, 3)
    with pytest.raises(NotImplementedError, match="0-d"):
        fuse(function)(x, torch.tensor(1))
    assert x.eq(1).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i + 3],
        lambda x, i: x[i, i + 3],
        lambda x, i: x[[0, 3]],
        lambda x, i: x.index_select(0, i - 1),
        lambda x, i: F.cross_entropy(x, i - 1),
        lambda x, i: F.nll_loss(x, i + (1 << 32)),
        lambda x, i: F.one_hot(i + 3, 3),
    ],
)
def test_an_index_out_of_range(function):
    for call in (function, fuse(function)):
        with pytest.raises((IndexError, RuntimeError)):
            call(torch.ones(3, 3), torch.zeros(3, dtype=torch.int64))


def test_a_list_of_indices_may_change(device):
    x, captured = torch.randn(5, 8, device=device), [4, 0]
    fused = fuse(lambda x, given: x[given] - x[captured])
    for given in ([1, 2], [3, -1], [2]):
        assert_close(fused(x, given), x[given] - x[captured])
        captured[1] += 1


@pytest.mark.parametrize("index", [[True, False], [[0], [1]], [0] * 257, [torch.tensor(0)]])
def test_lists_that_are_refused(index):
    with pytest.raises(NotImplementedError, match=r"mask|list"):
        fuse(lambda x: x[index])(torch.ones(2, 2))


def test_a_table_is_computed_only_where_it_is_read():
    fused = fuse(lambda x, i: (x.float() * 2)[i])
    assert len(plan(fused, torch.ones(9, 8).half(), torch.zeros(3, dtype=torch.long)).launches) == 1


def loss(x, target):
    return F.cross_entropy(x.float(), target)


def test_cross_entropy_of_halves(device):
    x = (4 * torch.randn(6, 40, device=device)).bfloat16()
    assert_like_unfused(loss, x, torch.tensor([0, 39, -100, 7, 7, -100], device=device))


def test_cross_entropy_passes_over_the_logits_once():
    x = torch.empty(512, 50_000, dtype=torch.bfloat16, device="meta")
    launches = plan(fuse(loss), x, torch.empty(512, dtype=torch.int64, device="meta")).launches
    assert [launch.blocks >= 128 for launch in launches].count(True) == 1
    assert len(launches) == 4  # the index, the logits, the targets' logits and the mean


@pytest.mark.parametrize(
    ("logits", "target"),
    [
        ([[1e4 + 9, 1e4], [0, -math.inf]], [0, 0]),
        ([[1, 2, -3e38]], [2]),
        ([[-math.inf, 1], [3, 2]], [-100, 1]),
        ([[1.0, 2]], [-100]),
    ],
)
def test_cross_entropy_at_the_edges(logits, target):
    args = torch.tensor(logits, requires_grad=True), torch.tensor(target)
    assert_close(outcome(fuse(loss), *args), outcome(loss, *args), equal_nan=True)


@pytest.mark.parametrize("shape", [(1,), (7,), (32,), (16, 1), (3, 16), (16, 16)])
@pytest.mark.parametrize("dim", [0, -1])
def test_positions_are_returned_as_they_are(shape, dim, device):
    def positions(x):
        along = torch.arange(x.shape[dim], device=x.device)
        spread = along.view(-1, *[1] * (x.ndim - 1)) if dim == 0 else along
        return along, spread.expand(x.shape).contiguous()

    assert_like_unfused(positions, torch.randn(shape, device=device))
