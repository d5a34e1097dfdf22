"""What replaces an op in Inductor's graph computes the op. These graphs run uncompiled."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import singe_ops
from singe_ops._torch.inductor.dissolve import dissolve
from singe_ops._torch.inductor.nodes import is_singe
from tests.support.backends import share
from tests.support.compare import about
from tests.table import Sample, each_op, op_named
from tests.torch_integration.inductor.support import ALWAYS_STAY

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Dissolved(torch.fx.Interpreter):
    def __init__(self, module):
        dissolve(module.graph)
        super().__init__(module)

    def call_function(self, target, args, kwargs):
        if str(target) == "prims.fma.default":  # which rounds twice until it is compiled
            a, b, c = args
            return (a.double() * b.double() + c.double()).to(a.dtype)
        return super().call_function(target, args, kwargs)


@each_op(lambda op: not op.updates and op.name not in ALWAYS_STAY)
def test_a_decomposition_has_the_ops_values_and_strides(op):
    for sample in share(op.samples(), "portable", f"dissolved {op}", portable=4):

        def call(*tensors, sample=sample):
            return op.outcome(op.function, sample.with_tensors(tensors))

        tensors = [tensor.detach() for tensor in sample.tensors]
        dissolved = Dissolved(make_fx(call, tracing_mode="fake")(*tensors))
        with about(sample):
            results = dissolved.run(*tensors)
            op.assert_outcome(results, sample)
            assert not any(torch._C._is_alias_of(y, x) for y in results for x in tensors)
            if {tensor.dtype for tensor in tensors + results} <= {torch.float32, torch.int32}:
                assert not any(map(is_singe, dissolved.graph.nodes))


def dissolving(graphs):
    def compiler(module, inputs):
        graphs.append(module.graph)
        return Dissolved(module).run

    return aot_autograd(fw_compiler=compiler)


@pytest.mark.parametrize(
    ("label", "call"),
    [
        ("slice", lambda x, n: Sample(x, (0, 0, 1, 0), (2, 3, n, 6))),
        ("concat", lambda x, n: Sample([x, x], 2)),
        ("repeat_kv", lambda x, n: Sample(x, n)),
        ("pad_constant", lambda x, n: Sample(x, (n, 1))),
        ("pad_reflect", lambda x, n: Sample(x, (0, 0, 1, n), "reflect")),
        ("transpose", lambda x, n: Sample(x, 1, 2)),
        ("add", lambda x, n: Sample(x, n)),
        ("argmax", lambda x, n: Sample(x, 2)),
        ("masked_softmax", lambda x, n: Sample(x.mT, None, 0.5, True)),
        ("rope", lambda x, n: Sample(x, x + 1, x[0, 0] + 2, x[0, 1] + 3)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("keeps", ["0", "1"], ids=["dissolved", "kept"])
def test_a_changing_length_compiles_once(label, call, keeps, monkeypatch):
    monkeypatch.setenv("SINGE_KEEP_OPS", keeps)
    op, graphs = op_named(label), []
    function = op.function

    @torch.compile(backend=dissolving(graphs), fullgraph=True, dynamic=True)
    def compiled(*args):
        return function(*args)

    # No size equals another at first, or the compiler would assume that they always do.
    for n in range(7, 2, -1):
        sample = call(torch.randn(2, 3, n + 4, 6), n)
        op.assert_outcome(op.outcome(compiled, sample), sample)
    (graph,) = graphs
    assert any(map(is_singe, graph.nodes)) == (keeps == "1")


def check_changing_float(function, x):
    """Returns how often the function was compiled."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for number in (0.5, 1.1, 2.3, 3.7):
        actual, expected = compiled(singe_ops, x, number), function(singe_ops, x, number)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        torch.testing.assert_close(actual, function(torch, x, number))
    return counter.frame_count


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("values", [[0, 1, 2, 3], 3], ids=["1-d", "0-d"])
def test_a_changing_float_recompiles_once(dtype, values):
    def function(library, x, number):
        return (
            library.mul(x, number),
            library.sub(number, x),
            library.lt(x, number),
            library.add(x, number, alpha=2),
            library.div(x, number, rounding_mode="floor"),
        )

    # Dynamo first assumes that numbers are constant. Beside a 0-d half, they stay so.
    compiles = check_changing_float(function, torch.tensor(values, dtype=dtype))
    assert compiles == 2 or (values, dtype) == (3, torch.bfloat16)


def test_a_changing_float_keeps_its_precision_beside_a_complex_tensor():
    x = torch.tensor([1 + 2j, 3], dtype=torch.complex128)
    assert check_changing_float(lambda library, x, number: library.add(x, number), x) == 2


def test_a_changing_dim_reaches_a_wrapper_that_dynamo_skips():
    skipped = torch.compiler.disable(singe_ops.sum, recursive=False)
    compiled = torch.compile(lambda x, dim: skipped(x, dim) + 1, backend="eager")
    x = torch.arange(24).view(2, 3, 4)
    for dim in range(3):
        assert torch.equal(compiled(x, dim), x.sum(dim) + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: singe_ops.add(x.to(torch.uint32), 1),
        lambda x: singe_ops.cast(x, torch.float8_e4m3fn),
        lambda x: singe_ops.transpose(x.to(torch.complex64)),
        singe_ops.fuse(lambda x: (x.to(torch.uint16) + 1).float()),
        lambda x: torch.ops.singe._pad_backward(x, (1, 1), "reflect"),
    ],
    ids=["uint32", "float8", "complex", "uint16 inside", "scatter"],
)
def test_what_inductor_cannot_compute_stays(function):
    graphs, x = [], torch.rand(3, 6) * 100
    torch.compile(function, backend=dissolving(graphs), fullgraph=True)(x)
    assert sum(map(is_singe, graphs[0].nodes)) == 1


def test_sizes_that_depend_on_data():
    def function(x):
        return singe_ops.sum(singe_ops.mul(singe_ops.concat([x[x > 0], x]), 2))

    x = torch.randn(9)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        total = torch.compile(function, backend=dissolving([]), fullgraph=True)(x)
    torch.testing.assert_close(total, 2 * (x.relu() + x).sum())
