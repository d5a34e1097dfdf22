"""`foreach` does what a loop over the unfused function does, in a few launches."""

import collections
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import singe_ops
from singe_ops import fuse
from tests.support.backends import on, on_kernels
from tests.support.compare import assert_same_bits
from tests.support.dispatch import SingeCalls
from tests.support.guard import assert_guard_intact, guarded
from tests.support.nvrtc import needs_nvrtc
from tests.support.tensors import moved

SHAPES = [(40, 24), (24,), (3, 5, 7), (), (0, 4), (1500,), (8, 8)]


def momentum_(param, grad, velocity, lr, decay):
    if decay != 0:
        grad = grad + decay * param
    param.sub_(velocity.mul_(0.9).add_(grad), alpha=lr)


def random_lists(count, shapes=SHAPES, device="cpu"):
    return [[torch.randn(shape, device=device) for shape in shapes] for _ in range(count)]


def loop(function, *args):
    length = len(next(x for x in args if isinstance(x, list)))
    return [function(*(x[i] if isinstance(x, list) else x for x in args)) for i in range(length)]


def check(function, make_arguments):
    """Compares the arguments afterwards, and returns the results beside those of a loop."""
    ours, theirs = (torch.manual_seed(0) and make_arguments() for _ in range(2))
    results, expected = fuse(function).foreach(*ours), loop(function, *theirs)
    assert_close(ours, theirs)
    return results, expected


def families(function, *args):
    return [launch.family for launch in singe_ops.plan(fuse(function).foreach, *args).launches]


def test_updates_with_shared_and_own_numbers(device):
    def arguments():
        decays = [0.1 * (len(shape) > 1) * n for n, shape in enumerate(SHAPES)]
        return *random_lists(3, device=device), 0.5, decays

    results, _ = check(momentum_, arguments)
    assert results is None
    assert set(families(momentum_, *arguments())) == {"batch"}


@pytest.mark.sanitize
@on_kernels
def test_more_tensors_than_a_launch_holds(device):
    sizes = [1 + 37 * n % 1100 for n in range(300)]
    outs = [guarded((size,), torch.float32, device) for size in sizes]
    xs = [torch.randn(size, device=device) for size in sizes]
    scale = fuse(lambda out, x, factor: out.copy_(x * factor))
    results = scale.foreach(outs, xs, [float(n) for n in range(300)])
    for n, (out, x, result) in enumerate(zip(outs, xs, results, strict=True)):
        assert result is out
        assert_same_bits(out, x * n)
        assert_guard_intact(out)


@needs_nvrtc
def test_a_model_takes_a_few_launches():
    lists = random_lists(3, [(768, 768), (768,), (3072, 768), (3072,)] * 37, "meta")
    plan = singe_ops.plan(fuse(momentum_).foreach, *lists, 0.5, 0.1, arch="sm_90")
    assert plan.family == "batch"
    assert len(plan.launches) <= 4
    plan.compile()


def test_each_result_becomes_a_list(device):
    Pair = collections.namedtuple("Pair", "sum size")

    def function(x, shared, *, scale):
        return {"scaled": x * shared * scale, "more": Pair(x.sum(), x.numel()), "same": shared}

    (xs,) = random_lists(1, [(4, 8), (8,), (2, 8)], device)
    shared = torch.randn(8, device=device)
    results = fuse(function).foreach(xs, shared, scale=[1.0, 2.0, 3.0])
    assert_close(results["scaled"], [x * shared * n for n, x in enumerate(xs, 1)])
    assert_close(results["more"].sum, [x.sum() for x in xs])
    assert results["more"].size == [32, 8, 16]
    assert [x is shared for x in results["same"]] == [True] * 3


def test_dtypes_layouts_and_options_may_differ(device):
    def function(x, y, negates):
        x.add_(1 if y is None else y)
        return -x if negates else x * 2

    def arguments():
        dense, square = torch.randn(2, 200, 200, device=device)
        xs = [dense, torch.ones(5, device=device).long(), torch.randn(9, 7, device=device)[:, :4]]
        return xs, [square.T, None, torch.tensor(2.0)], [False, True, False]

    assert_close(*check(function, arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(lambda x, y, z: ([x, x, y], [z, z, z]), id="updated_twice"),
        pytest.param(lambda x, y, z: ([x, y, z], [y, z, x]), id="read_by_another_call"),
        pytest.param(lambda x, y, z: ([x, y], [x, z]), id="first_call_has_an_alias"),
        pytest.param(lambda x, y, z: ([x, y], [z, y]), id="later_call_has_an_alias"),
        pytest.param(lambda x, y, z: (x, [y, z]), id="shared_and_updated"),
        pytest.param(lambda x, y, z: ([x[:5], x[4:9]], [y[:5], z[:5]]), id="overlapping"),
        pytest.param(lambda x, y, z: ([x, y[None], z], [z, x[None], y]), id="across_ranks"),
        pytest.param(lambda x, y, z: ([torch._neg_view(x), y], z), id="lazily_negated"),
    ],
)
def test_calls_that_share_memory_keep_their_order(arguments, device):
    def function(a, b):
        a.mul_(2)
        return a.add_(b) + b

    assert_close(*check(function, lambda: arguments(*torch.randn(3, 12, device=device))))


def test_slices_of_one_buffer_share_a_launch():
    params, grads = (list(x.split(64)) for x in torch.randn(2, 640))
    assert families(lambda param, grad: param.sub_(grad), params, grads) == ["batch"]


def test_views_inside_go_one_by_one(device):
    def function(x):
        x.data[1:].mul_(2)
        return x[None]

    assert_close(*check(function, lambda: random_lists(1, [(5,), (3, 4)], device)))


def test_an_error_in_a_later_call_leaves_every_tensor_alone(device):
    xs = [torch.ones(size, device=device) for size in (4, 4, 4)]
    ys = [torch.ones(size, device=device) for size in (4, 4, 5)]
    with pytest.raises(RuntimeError, match="broadcast"):
        fuse(lambda x, y: x.add_(y)).foreach(xs, ys)
    assert [(x.tolist(), x._version) for x in xs] == [([1] * 4, 0)] * 3


@pytest.mark.parametrize("lists", [(), ([1.0], [1.0, 2.0])])
def test_lists_must_have_one_length(lists):
    with pytest.raises(ValueError, match="one or more lists, all of one length"):
        fuse(lambda *args: args[0] * 2).foreach(torch.ones(1), *lists)


def test_empty_lists_give_an_empty_list():
    assert fuse(torch.neg).foreach([]) == []


def test_only_updated_tensors_get_a_new_version(device):
    params, grads, velocities = random_lists(3, [(4,), (2, 2)], device)
    loss = sum(param.requires_grad_().square().sum() for param in params)
    with torch.no_grad():
        fuse(momentum_).foreach(params, grads, velocities, 0.5, 0.1)
    assert [x._version for x in params + grads + velocities] == [1, 1, 0, 0, 1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_torch_would_not_update_is_refused():
    double_ = fuse(lambda x: x.mul_(2))
    with torch.inference_mode():
        frozen = torch.ones(2)
        double_.foreach([frozen])
    with pytest.raises(RuntimeError, match="inference tensor"):
        double_.foreach([frozen])
    with pytest.raises(RuntimeError, match="leaf"):
        double_.foreach([torch.ones(2, requires_grad=True)])
    assert frozen.tolist() == [2, 2]


def test_a_function_may_turn_gradients_off_itself(device):
    params = [torch.ones(4, device=device, requires_grad=True) for _ in range(2)]
    double_ = torch.no_grad()(lambda x: x.mul_(2))
    fuse(double_).foreach(params)
    assert [(x.tolist(), x.is_leaf) for x in params] == [([2] * 4, True)] * 2
    assert families(double_, params) == ["batch"]


def test_gradients_tangents_and_vmap():
    function = fuse(lambda x, y: (x * y).tanh())
    xs = [torch.randn(2, size, dtype=torch.float64, requires_grad=True) for size in (3, 4)]
    torch.autograd.gradcheck(lambda *xs: function.foreach(list(xs), 0.5), xs, check_forward_ad=True)
    with torch.no_grad():
        assert_close(torch.vmap(function.foreach, (0, None))(xs, 2.0), [(x * 2).tanh() for x in xs])


def test_a_dispatch_mode_sees_each_call():
    with SingeCalls() as calls:
        fuse(torch.neg).foreach(*random_lists(1))
    assert calls.count == len(SHAPES)


def test_a_fused_function_may_call_it():
    inner = fuse(lambda x, factor: x * factor)
    outer = fuse(lambda x, y: sum(inner.foreach([x, y], [2, 3])))
    assert outer(torch.ones(1), torch.ones(1)).item() == 5


def test_it_does_not_keep_the_function_alive():
    gc.disable()
    try:
        function = fuse(lambda x: x * 2)
        reference = weakref.ref(function)
        del function
        assert reference() is None
    finally:
        gc.enable()


class Step(torch.nn.Module):
    fused = staticmethod(fuse(momentum_))
    scaled = staticmethod(fuse(lambda x, factor: (x * factor, x.sum())))

    def forward(self, params, grads, velocities):
        self.fused.foreach(params, grads, velocities, 0.5, [0.0, 0.1])
        return self.scaled.foreach(params, factor=2.0)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("way", ["compile", "export", "strict_export"])
def test_compile_and_export(way):
    ours = random_lists(3, [(4, 3), (5,)])
    theirs, examples = (pytree.tree_map(lambda x: moved(x, "cpu"), ours) for _ in range(2))
    if way == "compile":
        step = torch.compile(Step(), fullgraph=True, backend="aot_eager")
    else:
        step = torch.export.export(Step(), tuple(examples), strict=way != "export").module()
    results = step(*ours)
    loop(momentum_, *theirs, 0.5, [0.0, 0.1])
    assert_close(ours, theirs)
    assert_close(results, ([x * 2 for x in theirs[0]], [x.sum() for x in theirs[0]]))


@on("cuda")
def test_a_cuda_graph_replays_it(device):
    ours = random_lists(3, device=device)
    theirs = pytree.tree_map(torch.clone, ours)
    step, lr = fuse(lambda x, y, z, lr: x.sub_(lr * z.add_(y))), torch.zeros((), device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step.foreach(*ours, lr)
    for rate in (0.5, 0.25):
        lr.fill_(rate)
        graph.replay()
        loop(step.__wrapped__, *theirs, rate)
    assert_close(ours, theirs)
