"""Every op keeps torch's contract for custom ops, and traces to the same results."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.backends import on, share
from tests.support.compare import about
from tests.table import each_op
from tests.table.leaves import needing_gradients, without_nans

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def metadata(tensor):
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset()


@on("portable", "cuda")
@each_op()
def test_opcheck(op, backend, device):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if backend == "portable":  # tracing is slow, and the same on every device
        checks.append("test_aot_dispatch_dynamic")
    first, *others = map(without_nans, op.samples())
    for sample in [first, *share(others, backend, op.label, portable=1, cuda=0)]:
        overload, call = op.dispatched(sample)
        call = needing_gradients(op, call.to(device))
        with about(sample):
            torch.library.opcheck(overload, call.args, call.kwargs, test_utils=checks)


@each_op(lambda op: op.has_out)
def test_opcheck_with_out(op):
    sample = without_nans(op.samples()[0])
    overload, call = op.dispatched(sample, out=op.expected(sample)[0])
    torch.library.opcheck(overload, call.args, call.kwargs)


@on("portable", "cuda")
@each_op()
def test_fake_results_lie_as_real_ones_do(op, device):
    for sample in op.samples():
        given = sample.to(device)
        with FakeTensorMode() as mode:
            fakes = op.outcome(op.function, given.map(mode.from_tensor))
        reals = op.outcome(op.function, given)
        with about(sample):
            assert list(map(metadata, fakes)) == list(map(metadata, reals))


def check_compiled(op, sample, device, compiler):
    function = op.function

    @torch.compile(backend=compiler, fullgraph=True, dynamic=True)
    def compiled(*args, **kwargs):
        return function(*args, **kwargs)

    given, eager = (needing_gradients(op, sample.to(device)) for _ in range(2))
    results = op.outcome(compiled, given)
    op.assert_outcome(results, sample)
    if results[0].requires_grad:
        weights = [torch.randn_like(result) for result in results]
        torch.autograd.backward(results, weights)
        torch.autograd.backward(op.outcome(function, eager), weights)
        torch.testing.assert_close([x.grad for x in given.tensors], [x.grad for x in eager.tensors])


@each_op()
def test_compiles_whole_with_dynamic_shapes(op):
    first, *others = op.samples()
    for sample in [first, *share(others, "portable", f"compiled {op}", portable=2)]:
        torch.compiler.reset()
        with about(sample):
            check_compiled(op, sample, "cpu", "aot_eager")
