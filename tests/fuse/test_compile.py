"""Fused functions under torch.compile and torch.export."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from singe_ops import fuse
from tests.fixtures import fused_format_1, fused_format_2
from tests.fixtures.fused_format_1 import Model, example_inputs, unfused
from tests.support.fusible import Pair, adam_, chain


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, **options):
    """`function` compiled whole, and a list of the ops in each graph that it has needed."""
    graphs = []

    def record(module, inputs):
        graphs.append([str(node.target) for node in module.graph.nodes])
        return module

    backend = aot_autograd(fw_compiler=record, bw_compiler=lambda module, inputs: module)
    return torch.compile(function, fullgraph=True, backend=backend, **options), graphs


def test_a_first_call_with_dynamic_shapes_and_gradients(device):
    function, graphs = compiled(fuse(chain), dynamic=True)
    for rows in (3, 4, 9):
        shapes = [(rows, 8), (rows, 8), (8,)]
        args = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        actual, expected = function(*args), chain(*args)
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(result.sum(), args) for result in (actual, expected)))
    (graph,) = graphs
    assert graph.count("singe.fused.default") == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_numbers_do_not_recompile(backend):
    counter = CompileCounterWithBackend(backend)
    function = torch.compile(fuse(adam_), fullgraph=True, backend=counter)
    actual = [torch.rand(10) for _ in range(4)]
    expected = [tensor.clone() for tensor in actual]
    for step in range(1, 8):
        function(*actual, lr=0.1 / step, betas=(0.9, 0.99), step=step)
        adam_(*expected, lr=0.1 / step, betas=(0.9, 0.99), step=step)
        assert_close(actual, expected)
    assert counter.frame_count == 2  # Dynamo first assumes that numbers are constant


def test_symbolic_numbers_promote_as_numbers():
    function, _ = compiled(fuse(lambda i, x, n: (i * n, x * n, x == n, x**n)), dynamic=True)
    i, x = torch.arange(3), torch.tensor([0.1, 0.3, 2]).half()
    for n in (0.1, 0.3):
        assert_close(function(i, x, n), (i * n, x * n, x == n, x**n))


def test_branches_and_sizes_are_guarded():
    def plain(x, n):
        return x * x.shape[0] ** -0.5 if n > 1 else x + n * x.shape[0]

    function, _ = compiled(fuse(plain), dynamic=True)
    for size, n in [(3, 2.0), (4, 0.5), (5, 3.0), (6, 0.25)]:
        x = torch.randn(size)
        assert_close(function(x, n), plain(x, n))


def test_options_and_structured_results():
    def plain(x, *, mode, dtype, bias=None):
        if mode == "list":
            return [x.sum(-1), x]
        return {"y": (x + 1).to(dtype), "rest": Pair(bias, 2.5)}

    fused = fuse(plain)

    def twice(function, x):
        return function(x, mode="list", dtype=None), function(x, mode="dict", dtype=torch.half)

    x = torch.randn(2, 3)
    function, _ = compiled(lambda x: twice(fused, x))
    assert_close(function(x), twice(plain, x))


def test_captured_values_are_guarded():
    scale, weight = 2.0, torch.randn(3)
    function, _ = compiled(fuse(lambda x: x * scale + weight))
    x = torch.randn(3)
    assert_close(function(x), x * 2 + weight)
    scale, weight = 3.0, torch.randn(3)
    assert_close(function(x), x * 3 + weight)


def test_a_function_that_captures_inside_a_checkpoint():
    scale, x = 2.0, torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    fused = fuse(lambda x: x * x * scale)
    function, _ = compiled(lambda x: checkpoint(fused, x, use_reentrant=False))
    assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [4] * 3


def test_many_fused_functions_do_not_share_a_recompile_limit():
    for n in range(torch._dynamo.config.recompile_limit + 1):
        fused = fuse(eval(f"lambda x: x + {n}"))
        assert torch.compile(fused, fullgraph=True, backend="eager")(torch.zeros(1)).item() == n


def test_fusing_inside_a_compiled_function():
    function, _ = compiled(lambda x: fuse(lambda y: y * 2)(x) + 1)
    assert function(torch.ones(1)).item() == 3


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op(strict):
    rows = torch.export.Dim("rows")
    shapes = ({0: rows}, None)
    program = torch.export.export(Model(), example_inputs(), dynamic_shapes=shapes, strict=strict)
    targets = [str(node.target) for node in program.graph.nodes]
    ops = [name for name in targets if name.startswith(("singe", "aten"))]
    assert ops == ["singe.fused.default"]
    args = example_inputs(rows=7)
    assert_close(program.module()(*args), unfused(*args))


class Mixed(torch.nn.Module):
    """Has a parameter, an update, and numbers of each type, one of which comes from a size."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4), requires_grad=False)

    def forward(self, x, total):
        return self.step(x, total, 2, 0.5), self.bare(x)

    @fuse
    def step(self, x, total, count, scale):
        total += count
        return x * self.weight * scale + x.shape[0] + x.shape[0] ** -0.5

    bare = staticmethod(fuse(torch.sin))


def test_an_exported_program_runs_in_a_new_process(tmp_path):
    model, shapes = Mixed(), ({0: torch.export.Dim("rows")}, None)
    program = torch.export.export(model, (torch.randn(3, 4), torch.zeros(2)), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(9, 4)
    torch.save((x, (x * model.weight * 0.5 + 9 + 1 / 3, x.sin())), tmp_path / "case.pt")
    script = """
import sys, torch, singe_ops
x, expected = torch.load(sys.argv[1] + "/case.pt")
total = torch.zeros(2)
model = torch.export.load(sys.argv[1] + "/model.pt2").module()
torch.testing.assert_close(model(x, total), expected)
assert total.tolist() == [2, 2]
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("fixture", [fused_format_1, fused_format_2], ids=["1", "2"])
def test_a_program_saved_in_each_format_still_runs(fixture, device):
    args = [tensor.to(device) for tensor in fixture.example_inputs(rows=5)]
    assert_close(torch.export.load(fixture.ARCHIVE).module()(*args), fixture.unfused(*args))
