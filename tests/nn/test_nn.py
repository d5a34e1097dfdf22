"""The building blocks for hand-written models."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close

from singe_ops import nn
from tests.support.backends import on


@pytest.fixture
def llama():
    return pytest.importorskip("transformers.models.llama.modeling_llama")


class TestRMSNorm:
    @on("portable", "cuda")
    @pytest.mark.parametrize("shape", [6, (3, 6)])
    @pytest.mark.parametrize("affine", [True, False])
    def test_it_stands_in_for_torchs(self, device, shape, affine):
        reference = torch.nn.RMSNorm(shape, 1e-3, affine, device=device)
        for weight in reference.parameters():
            torch.nn.init.normal_(weight)
        norm = nn.RMSNorm(shape, 1e-3, affine, device=device)
        norm.load_state_dict(reference.state_dict())
        x = torch.randn(6, 3, 2, device=device).permute(2, 1, 0).requires_grad_()

        def results(module):
            y = module(x)
            return y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])

        assert_close(results(norm), results(reference))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
    def test_the_default_eps_is_torchs(self, dtype):
        x = torch.full((1, 4), 3e-4, dtype=dtype)
        assert_close(nn.RMSNorm(4, dtype=dtype)(x), torch.nn.RMSNorm(4, dtype=dtype)(x))

    def test_a_wrong_shape(self):
        with pytest.raises(RuntimeError, match=r"end in sizes \[2, 3\], but got \[3, 2\]"):
            nn.RMSNorm((2, 3), elementwise_affine=False)(torch.ones(3, 2))


class TestDropIns:
    @pytest.mark.parametrize("name", ["repeat_kv", "apply_rotary_pos_emb"])
    def test_signatures(self, llama, name):
        def parameters(function):
            found = inspect.signature(getattr(function, "forward", function)).parameters
            return [(p.name, p.default) for p in found.values() if p.kind != p.KEYWORD_ONLY]

        assert parameters(getattr(nn, name)) == parameters(getattr(llama, name))

    def test_repeat_kv(self, llama):
        x = torch.randn(2, 5, 3, 4).transpose(1, 2)
        assert torch.equal(nn.repeat_kv(x, 2), llama.repeat_kv(x, 2))
        assert nn.repeat_kv(x, 1) is x

    @on("portable", "cuda")
    @pytest.mark.parametrize(
        ("table", "unsqueeze_dim", "heads_first"),
        [
            ((2, 5, 8), 1, True),
            ((1, 5, 8), -3, True),
            ((5, 8), 0, True),
            ((2, 5, 8), 2, False),
            ((5, 8), 1, False),
        ],
    )
    def test_apply_rotary_pos_emb(self, device, llama, table, unsqueeze_dim, heads_first):
        q, k = (torch.randn(2, 5, heads, 8, device=device) for heads in (4, 2))
        if heads_first:
            q, k = q.transpose(1, 2), k.transpose(1, 2)
        args = q, k, *torch.randn(2, *table, device=device), unsqueeze_dim
        rotated = nn.apply_rotary_pos_emb(*args)
        assert_close(rotated, llama.apply_rotary_pos_emb(*args))
        assert rotated[0].stride() == q.stride()

    def test_a_wrong_unsqueeze_dim(self):
        x, table = torch.ones(1, 1, 1, 2), torch.ones(1, 1, 2)
        with pytest.raises(ValueError, match="to be 1 or 2 for a 3-d cos, but got 3"):
            nn.apply_rotary_pos_emb(x, x, table, table, 3)


def tokens(count, **options):
    """Keys and values of different widths, laid out as projections leave them."""
    return [torch.randn(2, count, 3, width, **options).transpose(1, 2) for width in (8, 4)]


def joined(chunks):
    return tuple(torch.cat(parts, 2) for parts in zip(*chunks, strict=True))


class TestKVCache:
    def test_it_concatenates(self, device):
        cache, chunks = nn.KVCache(), []
        assert cache.length == 0
        for count in (5, 1, 0, 1, 70, 1):
            chunks.append(tokens(count, device=device))
            assert_close(cache.update(*chunks[-1]), joined(chunks), rtol=0, atol=0)
        assert cache.length == 78

    def test_growth_is_amortised(self):
        cache, copied, address = nn.KVCache(), 0, None
        for length in range(3000):
            keys, _ = cache.update(*tokens(1))
            if keys.data_ptr() != address:
                copied, address = copied + length, keys.data_ptr()
        assert copied < 10 * cache.length
        assert keys.untyped_storage().nbytes() < 1.2 * keys.numel() * keys.element_size()

    def test_results_outlive_a_crop(self):
        cache, first, second = nn.KVCache(), tokens(4), tokens(1)
        before = cache.update(*first)
        cache.keys, cache.values = (x[:, :, :2] for x in before)
        assert_close(cache.update(*second), joined([[x[:, :, :2] for x in first], second]))
        assert_close(before, first)

    @pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
    def test_copies_go_their_own_ways(self, duplicate):
        cache, (prefix, left, right) = nn.KVCache(), map(tokens, (4, 1, 1))
        cache.update(*prefix)
        other = duplicate(cache)
        other = pickle.loads(other) if isinstance(other, bytes) else other
        results = cache.update(*left), other.update(*right)
        assert_close(results, (joined([prefix, left]), joined([prefix, right])))

    def test_clearing_frees_the_buffers(self):
        cache = nn.KVCache()
        storage = weakref.ref(cache.update(*tokens(4))[0].untyped_storage())
        cache.keys = cache.values = None
        assert storage() is None

    def test_gradients_reach_every_token(self):
        cache, chunks = nn.KVCache(), [tokens(count, requires_grad=True) for count in (3, 1)]
        for chunk in chunks:
            keys, _ = cache.update(*chunk)
        (gradient,) = torch.autograd.grad(keys.square().sum(), chunks[0][0])
        assert_close(gradient, 2 * chunks[0][0])

    def test_an_update_spares_keys_saved_for_backward(self):
        cache, scale = nn.KVCache(), torch.ones((), requires_grad=True)
        keys, _ = cache.update(*tokens(3))
        loss = (keys * scale).sum()
        cache.update(*tokens(1))
        assert_close(torch.autograd.grad(loss, scale)[0], keys.sum())

    def test_in_and_out_of_inference_mode(self):
        cache, chunks = nn.KVCache(), [tokens(1) for _ in range(4)]
        for chunk, mode in zip(chunks, [torch.inference_mode, torch.no_grad] * 2, strict=True):
            with mode():
                cache.update(*chunk)
        assert_close((cache.keys, cache.values), joined(chunks))

    def test_dtypes_are_promoted_as_by_cat(self, device):
        cache = nn.KVCache()
        (k, v), wide = tokens(2, device=device), tokens(1, device=device)
        chunks = [(k, v.bfloat16()), wide]
        assert_close(cache.update(*chunks[0]), chunks[0])
        assert_close(cache.update(*wide), joined(chunks))

    @pytest.mark.parametrize("shape", [(1, 3, 1, 8), (2, 3, 100, 7), (2, 3, 8)])
    def test_a_wrong_shape_leaves_it_usable(self, shape):
        cache, chunks = nn.KVCache(), [tokens(2), tokens(80)]
        cache.update(*chunks[0])
        with pytest.raises(RuntimeError):
            cache.update(torch.ones(shape), torch.ones(shape))
        assert_close(cache.update(*chunks[1]), joined(chunks))

    def test_under_compile(self):
        cache, chunks = nn.KVCache(), [tokens(2) for _ in range(3)]
        compiled = torch.compile(cache.update, backend="aot_eager", fullgraph=True)
        for update, chunk in zip([cache.update, compiled, cache.update], chunks, strict=True):
            update(*chunk)
        assert_close((cache.keys, cache.values), joined(chunks))
