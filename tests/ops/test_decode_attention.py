"""`decode_attention`, beside a float64 softmax over each query's own keys."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import singe_ops
from tests.support.backends import backend_param, on
from tests.support.processes import run_python

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def reference(q, k, v, mask=None, lengths=None, scale=None, window=None, softcap=None, sinks=None):
    batch, heads, tokens, size = q.shape
    result = torch.zeros(q.shape, dtype=torch.float64, device=q.device)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    for row in range(batch):
        for token in range(tokens):
            end = (k.shape[2] if lengths is None else int(lengths[row])) - tokens + token + 1
            seen = slice(max(end - (window or end), 0), max(end, 0))
            scores = torch.einsum("hd,hsd->hs", q[row, :, token].double(), k[row, :, seen].double())
            scores *= size**-0.5 if scale is None else scale
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            if mask is not None:
                own = mask.expand(batch, heads, tokens, k.shape[2])[row, :, token, seen]
                scores = scores + (own.double().log() if own.dtype == torch.bool else own)
            extra = scores.new_full((heads,), -math.inf) if sinks is None else sinks.double()
            weights = torch.cat([scores, extra[:, None]], 1).softmax(1)[:, :-1].nan_to_num()
            result[row, :, token] = torch.einsum("hs,hsd->hd", weights, v[row, :, seen].double())
    return result


def check(q, k, v, **options):
    result = singe_ops.decode_attention(q, k, v, **options)
    assert (result.dtype, result.is_contiguous()) == (q.dtype, True)
    tolerance = torch.finfo(q.dtype).eps * (2 if q.dtype.itemsize == 2 else 32)
    assert_close(result.double(), reference(q, k, v, **options), rtol=tolerance, atol=tolerance)


def heads(device, dtype=torch.bfloat16, batch=2, groups=(4, 2), tokens=1, keys=40, size=64):
    q = torch.randn(batch, tokens, groups[0], size, device=device).to(dtype).transpose(1, 2)
    return q, *torch.randn(2, batch, groups[1], keys, size, device=device).to(dtype)


def random_call(seed, device, most_keys):
    draw = random.Random(seed)
    key_heads, batch, tokens = draw.randint(1, 2), draw.randint(1, 2), draw.choice([1, 1, 2, 5, 16])
    groups = key_heads * draw.choice([1, 2, 3, 4, 7, 8, 16] if tokens < 5 else [1, 3]), key_heads
    keys, size = draw.randint(1, most_keys), draw.choice([5, 32, 64, 64, 80, 128, 128, 192, 256])
    dtype = draw.choice([*DTYPES, *DTYPES[:2] * 2])
    q, k, v = heads(device, dtype, batch, groups, tokens, keys, size)
    if draw.random() < 0.2:
        k = k.mT.contiguous().mT
    shape = [draw.choice([1, n]) for n in (batch, groups[0], tokens)] + [keys]
    options = {
        "mask": draw.choice([torch.rand(shape) > 0.3, torch.randn(shape[draw.randrange(4) :])]),
        "lengths": torch.randint(keys + 1, (batch,)).to(draw.choice([torch.int32, torch.int64])),
        "scale": draw.uniform(-0.1, 0.1),
        "window": draw.randint(1, keys + 3),
        "softcap": 1.5,
        "sinks": torch.randn(groups[0]),
    }
    options = {
        name: value.to(device) if torch.is_tensor(value) else value
        for name, value in options.items()
        if draw.random() < 0.4
    }
    for row, length in enumerate(options.get("lengths", [])):
        k[row, :, length:] = v[row, :, length:] = math.nan
    return (q, k, v), options


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        backend_param(name, seed, id=str(seed), marks=[pytest.mark.sanitize] * (seed < 16))
        for name, count in {"portable": 40, "emulator": 6, "cuda": 120}.items()
        for seed in range(count)
    ],
)
def test_random_calls(seed, backend, device):
    arguments, options = random_call(seed, device, {"cuda": 5000}.get(backend, 60))
    check(*arguments, **options)


@pytest.mark.sanitize
def test_one_launch_suits_every_length(device):
    """The keys are split among blocks, of which a short length leaves some idle."""
    q, k, v = heads(device, batch=1, groups=(2, 1), keys=900)
    for length in (900, 300, 17, 1, 0):
        check(q, k, v, lengths=torch.tensor([length], device=device))
    check(q, k, v, window=600)


def test_a_query_that_sees_no_key_gives_zeros(device):
    q, k, v = heads(device)
    mask = torch.tensor([True, False], device=device).view(2, 1, 1, 1)
    assert not singe_ops.decode_attention(q, k, v, mask)[1].any()
    assert not singe_ops.decode_attention(q, k[:, :, :0], v[:, :, :0]).any()


def test_as_accurate_as_sdpa(device):
    q, k, v = heads(device, keys=200)
    exact = reference(q, k, v)
    ours = singe_ops.decode_attention(q, k, v)
    theirs = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


def test_large_scores_and_a_nan(device):
    q, k, v = heads(device)
    check(q * 300, k, v)
    k[0, 0, 3, 0] = math.nan
    is_nan = singe_ops.decode_attention(q, k, v).isnan().all(-1).flatten()
    assert is_nan.tolist() == [True, True] + [False] * 6


@on("portable", "emulator")
@pytest.mark.parametrize("length", [-1, 41, 2**32 + 1])
def test_a_length_outside_the_cache_fails(length, device):
    with pytest.raises((IndexError, RuntimeError), match=r"decode_attention: .*cache's length"):
        singe_ops.decode_attention(*heads(device), lengths=torch.tensor([3, length]))


@pytest.mark.cuda
def test_a_length_outside_the_cache_is_a_device_side_assertion():
    script = """
        import os, torch, singe_ops
        os.dup2(1, 2)
        x = torch.ones(1, 1, 1, 8).cuda()
        singe_ops.decode_attention(x, x, x, lengths=torch.tensor([2]).cuda())
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error)
    """
    assert "singe::decode_attention" in run_python(script)


@pytest.mark.cuda
def test_a_graph_follows_its_lengths():
    q, k, v = heads("cuda", groups=(8, 2), keys=20000)
    lengths, graph = torch.tensor([1, 2], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = singe_ops.decode_attention(q, k, v, lengths=lengths)
    for pair in ([20000, 5], [700, 19999], [700, 19999]):
        lengths.copy_(torch.tensor(pair))
        graph.replay()
        assert torch.equal(result, singe_ops.decode_attention(q, k, v, lengths=lengths))
        check(q, k, v, lengths=lengths)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: {"q": q[0]}, "expected q and k of shape"),
        (lambda q, k, v: {"q": q[:, :3]}, "key heads to divide the 3 query heads"),
        (lambda q, k, v: {"q": q.expand(-1, -1, 17, -1)}, "at most 16 query tokens"),
        (lambda q, k, v: {"v": v[:, :, 1:]}, "expected v of shape"),
        (lambda q, k, v: {"v": v.float()}, "the dtype of q"),
        (lambda q, k, v: dict.fromkeys("qkv", q.repeat(1, 1, 1, 5)), "head size of at most 256"),
        (lambda q, k, v: {"mask": torch.ones(39) > 0}, "mask to broadcast"),
        (lambda q, k, v: {"mask": torch.ones(40).long()}, "mask of bool or floats"),
        (lambda q, k, v: {"lengths": torch.ones(2)}, "lengths of int64 or int32"),
        (lambda q, k, v: {"lengths": torch.ones(3).int()}, "expected lengths of shape"),
        (lambda q, k, v: {"sinks": torch.ones(2)}, "expected sinks of shape"),
        (lambda q, k, v: {"window": 0}, "window of at least 1"),
        (lambda q, k, v: {"softcap": 0.0}, "positive, finite softcap"),
        (lambda q, k, v: {"q": q.requires_grad_()}, "for inference"),
    ],
)
def test_bad_arguments(change, message):
    q, k, v = heads("cpu")
    with pytest.raises(RuntimeError, match=f"singe::decode_attention: .*{message}"):
        singe_ops.decode_attention(**{"q": q, "k": k, "v": v} | change(q, k, v))


def test_under_vmap_it_says_what_it_lacks():
    q, k, v = heads("cpu")
    with pytest.raises(NotImplementedError, match=r"singe::decode_attention: .* vmap"):
        torch.vmap(singe_ops.decode_attention, (0, None, None))(q[None], k, v)


@on("portable", "cuda")
def test_it_compiles_and_exports(device, fresh_compiler):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, lengths):
            return singe_ops.decode_attention(q, k, v, lengths=lengths, window=30)

    lengths = torch.tensor([9, 33], device=device)
    compiled = torch.compile(Attention(), fullgraph=True, dynamic=True)
    for keys in (40, 50):
        arguments = (*heads(device, keys=keys), lengths)
        assert torch.equal(compiled(*arguments), Attention()(*arguments))
    exported = torch.export.export(Attention(), arguments).module()
    assert torch.equal(exported(*arguments), Attention()(*arguments))
    torch.library.opcheck(torch.ops.singe.decode_attention.default, arguments[:3])
