"""Functions with views, gathers and composites, under the rest of torch."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from singe_ops import fuse
from tests.support.fusible import rope
from tests.support.outcomes import outcome


def layer(x, weight, target):
    """Of each kind of step, one."""
    batch, length, width = x.shape
    normed = F.layer_norm(x + weight[target], (width,), weight[0])
    turned = rope(normed, weight[1].cos(), weight[1].sin())
    padded = torch.cat((F.softplus(turned), x[..., :1]), -1) + torch.arange(
        width + 1, device=x.device
    )
    return F.cross_entropy(padded.view(batch * length, -1), target.view(-1)), turned.max(1).values


def inputs(batch=2, length=3, device="cpu", dtype=torch.float64):
    options = {"device": device, "dtype": dtype, "requires_grad": True}
    target = torch.randint(4, (batch, length), device=device)
    return torch.randn(batch, length, 6, **options), torch.randn(4, 6, **options), target


def test_second_and_forward_derivatives():
    assert torch.autograd.gradcheck(fuse(layer), inputs(), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fuse(layer), inputs(), fast_mode=True)


@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, None), (1, 0, 2)])
def test_vmap(dims):
    samples = zip(inputs(), inputs(), dims, strict=True)
    args = [a if dim is None else torch.stack((a, b), dim) for a, b, dim in samples]
    assert_close(*(outcome(torch.vmap(one, dims), *args) for one in (fuse(layer), layer)))


def test_vmap_of_a_new_tensor_that_is_filled():
    def function(x):
        y = x.new_zeros(5)
        y[1:4] = x.sin()
        return y

    x = torch.randn(2, 3, requires_grad=True)
    assert_close(*(outcome(torch.vmap(one), x) for one in (fuse(function), function)))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_function_returns_torchs_named_tuple():
    x = torch.randn(2, 3)
    result = torch.compile(fuse(lambda x: x.max(1)), fullgraph=True, backend="aot_eager")(x)
    assert_close((result.values, result.indices), tuple(x.max(1)))


def test_an_export_that_only_updates_can_be_loaded(device):
    def append(cache, x):
        cache[:, 1:3] = x.sin()

    class Model(torch.nn.Module):
        forward = staticmethod(fuse(append))

    args, file = (torch.ones(2, 4, device=device), torch.randn(2, 2, device=device)), io.BytesIO()
    torch.export.save(torch.export.export(Model(), args), file)
    file.seek(0)
    program = torch.export.load(file)
    for one in (program, program.run_decompositions()):
        assert_close(outcome(one.module(), *args), outcome(append, *args))


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_size():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fuse(layer), backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(2, 3), (5, 7)]:
        args = inputs(*sizes)
        assert_close(outcome(compiled, *args), outcome(layer, *args))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["portable", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_compiled_dropout(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(fuse(lambda x: F.dropout(x)), backend=backend, fullgraph=True)
    x = torch.ones(64, 64, device=device, requires_grad=True)
    first, second = compiled(x), compiled(x)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert 0.4 < (first == second).float().mean() < 0.6


class Layer(torch.nn.Module):
    def forward(self, x, weight, target):
        return fused_layer(x, weight, target), fused_noise(x)


fused_layer, fused_noise = fuse(layer), fuse(lambda x: torch.rand_like(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    length = torch.export.Dim("length", min=2)
    shapes = ({1: length}, None, {1: length})
    program = torch.export.export(Layer(), inputs(), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, archive := io.BytesIO())
    model, args = torch.export.load(archive).module(), inputs(length=5)
    result, noise = model(*args)
    assert_close(result, layer(*args))
    assert noise.unique().numel() == noise.numel() and not torch.equal(noise, model(*args)[1])


@pytest.mark.cuda
def test_a_cuda_graph():
    args, fused, graph = inputs(device="cuda"), fuse(layer), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            result = fused(*args)
        for old, new in zip(args, inputs(device="cuda"), strict=True):
            old.copy_(new)
        graph.replay()
        assert_close(result, layer(*args))
