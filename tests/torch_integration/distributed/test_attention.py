"""The ops of an attention layer send nothing that they need not, forward or backward."""

import pytest
import torch

import singe_ops
from tests.table import attention
from tests.torch_integration.distributed.ranks import on_each_rank
from tests.torch_integration.distributed.tensors import (
    S0,
    S1,
    S2,
    P,
    R,
    assert_gradients,
    assert_whole,
    communicating,
    spread,
)


def attend(q, k, v, past, cos, sin, mask):
    q, k = singe_ops.rope(singe_ops.transpose(q, 1, 2), singe_ops.transpose(k, 1, 2), cos, sin)
    k = singe_ops.repeat_kv(singe_ops.concat([past, k], 2), 2)
    # Not matmuls, which in some versions of torch gather the heads to flatten them.
    scores = singe_ops.sum(singe_ops.mul(q.unsqueeze(3), k.unsqueeze(2)), -1)
    weights = singe_ops.masked_softmax(scores, mask, 0.5, causal=True)
    mixed = singe_ops.mul(weights.unsqueeze(-1), singe_ops.repeat_kv(v, 2).unsqueeze(2))
    return singe_ops.permute(singe_ops.sum(mixed, 3), (0, 2, 1, 3))


def attend_in_torch(q, k, v, past, cos, sin, mask):
    q, k = attention.rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    k = torch.cat([past, k], 2).repeat_interleave(2, 1)
    weights = attention.masked_softmax(q @ k.mT, mask, 0.5, causal=True)
    return (weights @ v.repeat_interleave(2, 1)).transpose(1, 2)


@pytest.mark.parametrize(
    ("of_projections", "of_heads"), [(S2, S1), (S0, S0)], ids=["heads", "uneven_batch"]
)
@on_each_rank
def test_sharded_attention_sends_nothing(mesh, of_projections, of_heads):
    shapes = [(3, 5, 4, 8), (3, 5, 2, 8), (3, 2, 7, 8), (3, 2, 2, 8)]
    wholes = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    constants = [*torch.randn(2, 1, 5, 8).double(), torch.arange(7) == 1]
    placements = [of_projections, of_projections, of_heads, of_heads]
    leaves = [spread(x, mesh, p) for x, p in zip(wholes, placements, strict=True)]
    with communicating():
        result = attend(*leaves, *(spread(x, mesh, R) for x in constants))
    expected = attend_in_torch(*wholes, *constants)
    assert result.placements == (of_projections,)
    assert_whole(result, expected)
    assert assert_gradients([result], leaves, [expected], wholes) == placements


@on_each_rank
def test_rope_takes_each_ranks_part_of_the_tables(mesh):
    wholes = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (3, 1)]
    tables = torch.randn(2, 5, 8)
    leaves = [spread(x, mesh, S2) for x in wholes]
    with communicating():
        results = singe_ops.rope(*leaves, *(spread(table, mesh, R) for table in tables))
    expected = attention.rope(*wholes, *tables)
    for result, wanted in zip(results, expected, strict=True):
        assert_whole(result, wanted)
    assert assert_gradients(results, leaves, expected, wholes) == [S2, S2]


@pytest.mark.parametrize("heads", [1, 3])
@on_each_rank
def test_heads_that_do_not_divide_are_repeated_whole(mesh, heads):
    whole = torch.randn(2, heads, 3, 4, requires_grad=True)
    x = spread(whole, mesh, S1)
    with communicating(all_gather=1):
        result = singe_ops.repeat_kv(x, 2)
    expected = whole.repeat_interleave(2, 1)
    assert_whole(result, expected)
    assert assert_gradients([result], [x], [expected], [whole]) == [R]


@pytest.mark.parametrize("shard", [S0, S1], ids=["batch", "sequence"])
@on_each_rank
def test_sharded_norms_leave_a_partial_weight_gradient(mesh, shard):
    wholes = [torch.randn(shape, requires_grad=True) for shape in [(3, 5, 8), (3, 5, 8), (8,)]]
    leaves = [spread(x, mesh, shard if x.dim() == 3 else R) for x in wholes]

    def normalize(ops, x, residual, weight):
        return ops.add_rms_norm(ops.rms_norm(x, weight), residual, weight)

    with communicating():
        results = normalize(singe_ops, *leaves)
    expected = normalize(attention, *wholes)
    for result, wanted in zip(results, expected, strict=True):
        assert_whole(result, wanted)
    assert assert_gradients(results, leaves, expected, wholes) == [shard, shard, P]


@on_each_rank
def test_a_partial_input_is_scattered_to_the_residuals_shards(mesh):
    x, residual = torch.randn(2, 2, 6, 8)
    with communicating(reduce_scatter=1):
        normed, _ = singe_ops.add_rms_norm(spread(x, mesh, P), spread(residual, mesh, S1), None)
    assert normed.placements == (S1,)
    assert_whole(normed, attention.rms_norm(x + residual, None))


@on_each_rank
def test_a_partial_gradient_passes_through_a_norm(mesh):
    whole, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8)
    x = spread(whole, mesh, R)
    result = singe_ops.rms_norm(x, spread(weight, mesh, R))
    expected = attention.rms_norm(whole, weight)
    assert assert_gradients([result], [x], [expected], [whole], seeded_as=P) == [P]


@pytest.mark.parametrize("causal", [False, True])
@on_each_rank
def test_sharded_queries_are_gathered_only_for_a_causal_mask(mesh, causal):
    whole = torch.randn(2, 5, 7, requires_grad=True)
    x = spread(whole, mesh, S1)
    with communicating(all_gather=int(causal)):
        result = singe_ops.masked_softmax(x, causal=causal)
    expected = attention.masked_softmax(whole, causal=causal)
    assert_whole(result, expected)
    assert_gradients([result], [x], [expected], [whole], seeded_as=S1, all_gather=2 * causal)


@pytest.mark.parametrize("start", [3, [[6, 0, -9], [-1, 4, 3], [1, 2, 5]]], ids=["start", "tensor"])
@pytest.mark.parametrize(
    ("of_caches", "of_entries"), [(S0, S0), (S1, S1), (S2, R)], ids=["batch", "heads", "tokens"]
)
@on_each_rank
def test_kv_append_writes_each_shard_where_it_lies(mesh, of_caches, of_entries, start):
    wholes = [*torch.randn(2, 3, 3, 7, 4), *torch.randn(2, 3, 3, 3, 4)]
    caches = [spread(x, mesh, of_caches) for x in wholes[:2]]
    entries = [spread(x, mesh, of_entries) for x in wholes[2:]]
    start = start if isinstance(start, int) else torch.tensor(start)
    with communicating():
        where = start if isinstance(start, int) else spread(start, mesh, R)
        singe_ops.kv_append(*caches, *entries, where)
    attention.kv_append(*wholes, start)
    assert_whole(caches[0], wholes[0])
    assert_whole(caches[1], wholes[1])


@on_each_rank
def test_kv_append_past_all_the_shards_fails_on_every_rank(mesh):
    caches = [spread(x, mesh, S2) for x in torch.zeros(2, 1, 1, 7, 4)]
    token = spread(torch.ones(1, 1, 1, 4), mesh, R)
    with pytest.raises(IndexError, match="singe::kv_append: expected positions below"):
        singe_ops.kv_append(*caches, token, token, spread(torch.tensor([7]), mesh, R))


@on_each_rank
def test_a_cache_of_sharded_heads(mesh):
    cache, wholes = singe_ops.nn.KVCache(), [torch.randn(2, 4, count, 8) for count in (3, 1)]
    for tokens in [spread(whole, mesh, S1) for whole in wholes]:
        with communicating():
            keys, _ = cache.update(tokens, tokens)
    assert_whole(keys, torch.cat(wholes, 2))
