"""What `vmap` needs beyond the table's samples: promotion, programs, caches and errors."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jvp, vmap
from torch.testing import assert_close

import singe_ops
from singe_ops import fuse
from tests.support.backends import on
from tests.support.compare import about
from tests.support.dispatch import (
    SingeCalls,
    without_the_loop_over_samples,  # noqa: F401
)
from tests.table import attention

singe = torch.ops.singe
on_devices = on("portable", "cuda")


def looped(function, in_dims=0):
    """`vmap` over dim 0, as a loop over the samples."""

    def mapped(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        size = next(len(x) for x, dim in zip(args, dims, strict=True) if dim is not None)
        results = [
            function(*(x if dim is None else x[n] for x, dim in zip(args, dims, strict=True)))
            for n in range(size)
        ]
        if torch.is_tensor(results[0]):
            return torch.stack(results)
        return tuple(map(torch.stack, zip(*results, strict=True)))

    return mapped


def each_in_dims(count):
    return [dims for dims in itertools.product([0, None], repeat=count) if 0 in dims]


def batch_of(shapes, in_dims, **options):
    pairs = zip(shapes, in_dims, strict=True)
    return [torch.randn(shape if dim is None else (3, *shape), **options) for shape, dim in pairs]


@on_devices
@pytest.mark.parametrize("shapes", [((4,), ()), ((), (4,)), ((), ())], ids=str)
def test_a_0d_sample_promotes_as_one(shapes, device):
    for in_dims in each_in_dims(2):
        a, b = batch_of(shapes, in_dims, device=device)
        for args in [
            (a.half(), b),
            (a.mul(9).int(), b.mul(9).long()),
            (a.mul(9).int(), b.double()),
        ]:
            actual = vmap(singe_ops.maximum, in_dims)(*args)
            assert_close(actual, looped(torch.maximum, in_dims)(*args))


def test_a_0d_sample_keeps_its_precision_beside_halves():
    x, scales = torch.full((4,), 60000.0).half(), torch.tensor([1e-9, 2e-9])
    expected = (scales[:, None] * x.float()).half()
    assert_close(vmap(singe_ops.mul, (None, 0))(x, scales), expected, rtol=0, atol=0)


@pytest.mark.cuda
def test_0d_samples_on_the_host_go_with_a_gpu_tensor():
    x, numbers = torch.randn(4, device="cuda"), torch.randn(3)
    for function in (singe_ops.mul, fuse(torch.mul)):
        assert_close(vmap(function, (None, 0))(x, numbers), numbers.cuda()[:, None] * x)


@pytest.mark.parametrize("name", ["sum", "all", "amax"])
def test_an_empty_list_of_dims(name):
    x = torch.randn(3, 2, 4).relu()
    actual = vmap(lambda x: getattr(singe_ops, name)(x, []))(x)
    assert_close(actual, looped(lambda x: getattr(torch, name)(x, []))(x))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: singe_ops.sum(x, -3), IndexError, "dim"),
        (lambda x: singe_ops.pad(x, (1,) * 6), RuntimeError, "at most 2 dims"),
        (lambda x: singe_ops.masked_softmax(x[0], causal=True), RuntimeError, "queries, keys"),
        (lambda x: singe_ops.rms_norm(x[0, 0], None), RuntimeError, "it is 0-d"),
        (lambda x: singe_ops.concat([x[0, 0]]), RuntimeError, "is 0-d"),
        (lambda x: singe_ops.masked_fill(x, x > 0, x[0]), RuntimeError, "0-d tensor for value"),
        (lambda x: singe_ops.add(x, 1, out=x.new_empty(0)), RuntimeError, "cannot resize"),
    ],
)
def test_errors_are_those_of_one_sample(function, error, message):
    with pytest.raises(error, match=message):
        vmap(function)(torch.randn(2, 2, 2))


def several(a, b, c):
    return a * b + c, b.exp(), (c + 1).sum(0), (a * c).amax(0), b.logsumexp(0)


@on_devices
@pytest.mark.parametrize("shapes", [((2, 4), (4,), (5, 1, 1)), ((), (3,), ())], ids=str)
def test_outputs_of_different_ranks_and_inputs(shapes, device):
    for in_dims in each_in_dims(3):
        args = batch_of(shapes, in_dims, device=device)
        with about(in_dims):
            assert_close(vmap(fuse(several), in_dims)(*args), looped(several, in_dims)(*args))


def test_an_output_that_depends_on_no_batched_input_is_not_batched():
    function = fuse(lambda a, b: (a + b, b * 2))
    a, b = torch.randn(3, 4), torch.randn(4)
    assert_close(vmap(function, (0, None), (0, None))(a, b), (a + b, b * 2))


@pytest.mark.parametrize("dim", [0, 1, -1, -2])
def test_positions_count_along_a_dim_of_the_sample(dim):
    program = "singe-program 1 float32\n%0 = tensor float32\n%1 = position int64\n"
    program += "%2 = add %0 %1\noutput %2\n"
    x = torch.randn(2, 3, 4)
    positions = torch.arange(4) if dim % 2 else torch.arange(3)[:, None]
    assert_close(vmap(lambda x: singe.fused(program, [x], [dim])[0])(x), x + positions)


def test_the_row_of_a_0d_sample_is_itself():
    program = "singe-program 1 float32\n%0 = tensor float32\n%1 = row_sum %0\noutput %1\n"
    x = torch.randn(3)
    assert_close(vmap(lambda x: singe.fused(program, [x], [])[0])(x), x)
    assert_close(vmap(singe_ops.masked_softmax)(x), torch.ones(3))


def test_a_program_may_name_dims_that_the_sample_lacks():
    program = "singe-program 2 float32\n%0 = tensor float32\n%1 = iota -2\n%2 = sum %0 -3 -1\n"
    program += "%3 = add %2 %1\noutput %3 -4\noutput %2\n"
    x = torch.randn(3, 4)
    with SingeCalls() as calls:
        actual = vmap(lambda x: singe.fused(program, [x], [2]))(x)
    sums = x.sum(1, keepdim=True)
    assert_close(actual, [(sums + torch.arange(2))[..., None], sums])
    assert calls.count == 1


def test_derivatives_through_a_batch_that_is_filled_in_place():
    x, mask = torch.randn(3, 4), torch.arange(4) == 1
    fill = vmap(lambda x: singe_ops.masked_fill_(x * 2, mask, 1))
    expected = (2.0 * ~mask).expand(3, 4)
    assert_close(jvp(fill, (x,), (torch.ones(3, 4),))[1], expected)
    assert_close(grad(lambda x: fill(x).sum())(x), expected)


def step_(param, gradient, m, count):
    count.add_(1)
    m.mul_(0.9).add_(gradient, alpha=0.1)
    return param.sub_(m / count), m


@on_devices
def test_updates_of_batched_and_shared_tensors(device):
    for in_dims in [(0, 0, 0, 0), (0, None, 0, None), (0, None, None, None)]:
        args = batch_of([(4,), (4,), (4,), ()], in_dims, device=device)
        expected = [x.clone() for x in args]
        vmap(step_, in_dims)(*expected)
        vmap(fuse(step_), in_dims)(*args)
        assert_close(args, expected)


def test_a_refused_update_writes_nothing():
    in_dims = (0, 0, None, 0)
    args = batch_of([(4,), (4,), (4,), ()], in_dims)
    before = [x.clone() for x in args]
    with pytest.raises(RuntimeError, match="map over the destination"):
        vmap(fuse(step_), in_dims)(*args)
    assert_close(args, before)


def test_derivatives_of_a_fused_function():
    def distance(a, b):
        return (a.clone().mul_(b).sin_() - b).square().sum()

    def updating(a, b):
        return a.mul_(b).sin_() - b

    def fused_in_two(a, b):
        return fuse(updating)(a.clone(), b).square().sum()

    a, b = torch.randn(2, 3, 4, dtype=torch.float64)
    for transform in [
        lambda f: vmap(grad(f, (0, 1))),
        lambda f: grad(lambda a, b: vmap(f)(a, b).sum(), (0, 1)),
        lambda f: lambda a, b: jvp(vmap(f), (a, b), (b, a)),
        lambda f: vmap(hessian(f)),
    ]:
        for function in (fuse(distance), fused_in_two):
            assert_close(transform(function)(a, b), transform(distance)(a, b))


@on_devices
def test_an_ensemble_of_norms(device):
    x, weights = torch.randn(5, 8, device=device), torch.randn(3, 8, device=device)
    with SingeCalls() as calls:
        actual = vmap(singe_ops.rms_norm, (None, 0))(x, weights)
    assert_close(actual, F.rms_norm(x, (8,), eps=1e-6) * weights[:, None])
    assert calls.count == 1


def test_rope_leaves_shared_keys_unbatched():
    q, k, cos, sin = batch_of([(2, 4, 5, 8), (2, 2, 5, 8), (2, 5, 8), (2, 5, 8)], (0, *[None] * 3))
    _, turned = vmap(singe_ops.rope, (0, None, None, None), (0, None))(q, k, cos, sin)
    assert_close(turned, attention.rope(q[0], k, cos, sin)[1])


@on_devices
@pytest.mark.parametrize("dim", [0, 1, 3])
def test_each_sample_appends_at_its_own_positions(dim, device):
    caches, entries = torch.randn(2, 3, 2, 2, 7, 4), torch.randn(2, 3, 2, 2, 2, 4)
    positions = torch.tensor([[0, 1], [5, 2], [6, -1]])
    moved = [cache.movedim(0, dim).contiguous().to(device, copy=True) for cache in caches]
    append = vmap(lambda *args: singe_ops.kv_append(*args) or args[0], (dim, dim, 0, 0, 0))
    append(*moved, *entries.to(device), positions.to(device))
    for sample in zip(*caches, *entries, positions, strict=True):
        attention.kv_append(*sample)
    assert_close([cache.movedim(dim, 0).cpu() for cache in moved], list(caches))


@pytest.mark.parametrize("start", [2, torch.tensor([[0, 1], [5, 2]])], ids=["start", "positions"])
def test_one_cache_alone_is_batched(start):
    k_cache, k = torch.randn(3, 2, 2, 7, 4), torch.randn(3, 2, 2, 2, 4)
    v_cache, v = torch.randn(2, 2, 7, 4), torch.randn(2, 2, 2, 4)
    expected = k_cache.clone(), v_cache.clone()
    vmap(lambda cache, k: singe_ops.kv_append(cache, v_cache, k, v, start) or k)(k_cache, k)
    for cache, entries in zip(expected[0], k, strict=True):
        attention.kv_append(cache, expected[1], entries, v, start)
    assert_close((k_cache, v_cache), expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_causal_mask_compiled_with_dynamic_shapes():
    function = vmap(lambda x: singe_ops.masked_softmax(x, causal=True))
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (torch.randn(2, 3, 5), torch.randn(3, 4, 7)):
        assert_close(compiled(x), attention.masked_softmax(x, causal=True))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_with_dynamic_shapes():
    def loss(add, repeat, total):
        return lambda x, bias: total(repeat(add(x, bias), 2).sin(), (0, 1, 2, 3))

    ours = loss(singe_ops.add, singe_ops.repeat_kv, singe_ops.sum)
    theirs = loss(torch.add, lambda x, n: x.repeat_interleave(n, 1), torch.sum)
    compiled = torch.compile(
        vmap(grad(ours), (0, None)), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for size in (3, 7):
        x, bias = torch.randn(size, 2, 4, 5, 6), torch.randn(6)
        assert_close(compiled(x, bias), looped(grad(theirs), (0, None))(x, bias))
