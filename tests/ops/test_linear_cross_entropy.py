"""`linear_cross_entropy` against a linear layer and torch's loss."""

import functools
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import singe_ops
from singe_ops import linear_cross_entropy
from tests.support.backends import on, share
from tests.support.compare import about
from tests.support.losses import (
    IGNORED,
    assert_as_accurate,
    eager_head,
    eager_loss,
    loss_and_gradients,
    targets,
)

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
REDUCTIONS = ("mean", "sum", "none")
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def in_chunks_of(chunk):
    """The op, with chunks that are small enough for a test to have several."""

    def function(x, matrix, target, *, linear_bias=None, **options):
        reduces = options.get("reduction") != "none"
        wanted = [reduces and p is not None and p.requires_grad for p in (x, matrix, linear_bias)]
        private = {"chunk": chunk, "upstream": None, "wanted": wanted, "linear_bias": linear_bias}
        return torch.ops.singe._linear_cross_entropy(x, matrix, target, **options, **private)[0]

    return function


def head(shape, hidden, classes, dtype=torch.float32, device="cpu"):
    """An input, a weight and a bias."""
    sizes = {(*shape, hidden): 1, (classes, hidden): 2 / hidden**0.5, (classes,): 1}
    return [(scale * torch.randn(size, device=device)).to(dtype) for size, scale in sizes.items()]


def both(function, target, **options):
    def call(function, x, weight, bias=None):
        return function(x, weight, target, linear_bias=bias, **options)

    return [functools.partial(call, each) for each in (function, eager_head)]


def test_every_option_is_as_accurate_as_eager(backend, device):
    cases = itertools.product(DTYPES, REDUCTIONS, (False, True), (0.0, 0.1), (None, 5.0), (2, 3))
    for case in share(cases, backend, "head", portable=48, emulator=2, cuda=18):
        dtype, reduction, is_weighted, smoothing, softcap, parameters = case
        options = {"reduction": reduction, "label_smoothing": smoothing, "softcap": softcap}
        weight = 5 * torch.rand(203, device=device) if is_weighted else None
        target = targets((3, 50), 203, device)
        upstream = torch.randn(target.shape if reduction == "none" else (), device=device)
        tensors = head(target.shape, 24, 203, dtype, device)[:parameters]
        for function in (linear_cross_entropy, in_chunks_of(64)):
            with about(case):
                functions = both(function, target, weight=weight, **options)
                assert_as_accurate(*functions, tensors, upstream)


@on("emulator", "cuda")
@pytest.mark.parametrize(
    ("dtype", "reduction", "is_weighted", "options"),
    [
        (torch.bfloat16, "mean", False, {}),
        (torch.float16, "none", True, {"label_smoothing": 0.1, "softcap": 5.0}),
        (torch.bfloat16, "sum", True, {}),
    ],
)
def test_rows_of_whole_packs_are_read_once(device, dtype, reduction, is_weighted, options):
    weight = 5 * torch.rand(200, device=device) if is_weighted else None
    target = targets((150,), 200, device)
    upstream = torch.randn(target.shape if reduction == "none" else (), device=device)
    functions = both(in_chunks_of(64), target, weight=weight, reduction=reduction, **options)
    x, linear_weight, bias = head(target.shape, 24, 200, dtype, device)
    if not options:
        bias[::7] = -1e4  # It masks some targets too.
    assert_as_accurate(*functions, [x, linear_weight, bias], upstream)


@on("portable", "cuda")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_error_does_not_grow_with_the_number_of_chunks(device, reduction):
    functions = both(in_chunks_of(16), targets((2048,), 40, device), reduction=reduction)
    assert_as_accurate(*functions, head((2048,), 16, 40, torch.bfloat16, device))


@on("cuda")
@pytest.mark.parametrize("upstream", [1.0, 0.37])
@pytest.mark.parametrize(
    ("tokens", "classes"),
    [
        (300, 35_001),
        (2500, 70_000),
        (4000, 35_001),
        (4093, 70_000),
        (5000, 35_001),
        (8192, 34_000),
        (12_500, 34_000),
    ],
)
def test_large_heads_in_one_two_and_more_chunks(device, tokens, classes, upstream):
    target = targets((tokens,), classes, device)
    tensors = head((tokens,), 2048, classes, torch.bfloat16, device)[:2]
    # For an odd vocabulary, cuBLAS rounds a few of eager's logits the other way. The tokens' errors
    # cancel in a mean by chance, so eager's counts as at least its own standard deviation.
    ours, theirs = both(linear_cross_entropy, target, reduction="none")
    exact = theirs(*(x.double() for x in tensors))
    deviation = (theirs(*tensors) - exact).norm()
    assert (ours(*tensors) - exact).norm() <= 1.1 * deviation
    usual_error = deviation / (target != IGNORED).sum()
    upstream = torch.tensor(upstream, device=device)
    assert_as_accurate(*both(linear_cross_entropy, target), tensors, upstream, usual_error)


@pytest.mark.parametrize(
    ("chunk", "reduction", "parameters", "options"),
    [
        (64, "mean", 2, {}),
        (80, "sum", 3, {"label_smoothing": 0.1, "softcap": 5.0}),
        (56, "none", 3, {}),
    ],
)
@pytest.mark.parametrize("classes", [200, 203])
def test_a_chunk_that_waits_in_the_weights_gradient(
    device, chunk, reduction, parameters, options, classes
):
    target = targets((110,), classes, device)
    upstream = torch.full(target.shape if reduction == "none" else (), 0.37, device=device)
    functions = both(in_chunks_of(chunk), target, reduction=reduction, **options)
    tensors = head((110,), 64, classes, torch.bfloat16, device)[:parameters]
    assert_as_accurate(*functions, tensors, upstream)


@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "summed_in"),
    [
        (torch.bfloat16, 8192, 4096, torch.bfloat16),
        (torch.bfloat16, 8192, 2048, torch.float32),
        (torch.bfloat16, 16_384, 8192, torch.bfloat16),
        (torch.bfloat16, 16_385, 8192, torch.float32),
        (torch.float16, 8192, 4096, torch.float32),
    ],
)
def test_the_weights_gradient_is_narrow_if_a_chunk_fits_in_it(dtype, tokens, hidden, summed_in):
    x, weight, _ = head((tokens,), hidden, 128_256, dtype, "meta")
    private = {"chunk": None, "upstream": None, "wanted": [False, True, False]}
    results = torch.ops.singe._linear_cross_entropy(x, weight, x[:, 0].long(), **private)
    assert results[-1].dtype == summed_in


@on("cuda")
def test_memory_is_far_below_that_of_the_logits(device):
    tokens, classes = 32_768, 50_257
    x, weight, _ = head((tokens,), 256, classes, torch.bfloat16, device)
    function, _ = both(linear_cross_entropy, targets((tokens,), classes, device))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss_and_gradients(function, [x, weight])
    assert torch.cuda.max_memory_allocated() - before < tokens * classes * 2 / 5


@on("portable", "cuda")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_under_a_loss_scale(device, reduction):
    """The rare classes' gradients would underflow but for the scale, and too large a one shows."""
    x, weight, bias = head((32,), 16, 64, torch.float16, device)
    bias[32:] = -17
    functions = both(linear_cross_entropy, targets((32,), 32, device), reduction=reduction)

    def gradients(function, scale, tensors=(x, weight, bias)):
        return loss_and_gradients(lambda *p: function(*p).mean() * scale, tensors)[1:]

    exact = gradients(functions[1], 2.0**16, [p.double() for p in (x, weight, bias)])[1][32:]
    ours, theirs = ((gradients(f, 2.0**16)[1][32:] - exact).norm() for f in functions)
    assert ours <= 1.5 * theirs < 0.03 * exact.norm()
    assert not any(each.isfinite().all() for each in gradients(functions[0], 2.0**30))


@on("portable", "cuda")
@each_reduction
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [0, 5])
@pytest.mark.parametrize("upstream", [1.0, math.inf, math.nan])
def test_no_tokens_and_no_targets_are_as_in_torch(device, reduction, dtype, tokens, upstream):
    target = torch.full((tokens,), IGNORED, device=device)
    functions = both(linear_cross_entropy, target, reduction=reduction)
    tensors = head((tokens,), 8, 7, dtype, device)
    upstream = torch.full((tokens,) if reduction == "none" else (), upstream, device=device)
    results = (loss_and_gradients(each, tensors, upstream) for each in functions)
    assert_close(*results, equal_nan=True)


@on("portable", "cuda")
@each_reduction
def test_any_layout_and_any_leading_dims(device, reduction):
    x, weight, bias = head((4, 6), 16, 22, device=device)
    target = targets((4, 6), 11, device)
    weight, bias = weight.t().contiguous().t()[::2, ::2], bias[::2]
    for index in (slice(None), (slice(None), slice(1, None, 2)), (2, 3)):
        functions = both(linear_cross_entropy, target[index].clamp(min=0), reduction=reduction)
        tensors = x[index][..., ::2], weight, bias
        assert_close(*(loss_and_gradients(each, tensors) for each in functions))


@on("portable", "cuda")
@each_reduction
def test_backward_twice_gives_the_same(device, reduction):
    tensors = [p.requires_grad_() for p in head((6,), 8, 11, device=device)]
    ours, theirs = both(linear_cross_entropy, targets((6,), 11, device), reduction=reduction)
    loss = ours(*tensors)
    loss *= 3
    for _ in range(2):
        loss.sum().backward(retain_graph=True)
    assert_close(
        [p.grad for p in tensors], torch.autograd.grad(6 * theirs(*tensors).sum(), tensors)
    )


@pytest.mark.parametrize(
    ("trained", "reduction", "matmuls"),
    [((), "mean", 1), ((0,), "mean", 2), ((1,), "sum", 2), ((0, 1), "mean", 3), ((0,), "none", 3)],
)
def test_no_matmul_is_spent_on_a_gradient_that_nobody_needs(trained, reduction, matmuls):
    tensors = [p.requires_grad_(index in trained) for index, p in enumerate(head((6,), 8, 11)[:2])]
    with torch.profiler.profile() as profile:
        loss = linear_cross_entropy(*tensors, targets((6,), 11), reduction=reduction)
        if trained:
            loss.sum().backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == matmuls


def test_an_odd_vocabulary_leaves_its_last_classes_to_matmuls_of_their_own():
    tensors = [p.requires_grad_() for p in head((6,), 8, 5003)[:2]]
    with torch.profiler.profile(record_shapes=True) as profile:
        linear_cross_entropy(*tensors, targets((6,), 5003))
    matmuls = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm_")]
    sizes = {size for event in matmuls for shape in event.input_shapes for size in shape}
    assert sizes == {6, 8, 5000, 3}
    assert_as_accurate(*both(linear_cross_entropy, targets((6,), 5003)), head((6,), 8, 5003))


@on("portable", "cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_the_head_as_it_does_a_linear_layer(device, dtype):
    def under_autocast(function, *tensors):
        with torch.autocast(device.type, dtype, enabled=tensors[0].dtype != torch.float64):
            return function(*tensors)

    functions = both(linear_cross_entropy, targets((90,), 50, device))
    ours, theirs = (functools.partial(under_autocast, each) for each in functions)
    tensors = head((90,), 16, 50, device=device)
    assert_as_accurate(ours, theirs, tensors)
    assert_close(ours(*tensors), theirs(*tensors))


@each_reduction
def test_derivatives_beyond_the_first_are_errors(reduction):
    function, _ = both(linear_cross_entropy, targets((6,), 11), reduction=reduction)
    x, weight, _ = head((6,), 8, 11)
    with pytest.raises(NotImplementedError, match="no derivative in forward mode"):
        torch.func.jvp(lambda x: function(x, weight), (x,), (x,))
    (gradient,) = torch.autograd.grad(
        function(x.requires_grad_(), weight).sum(), x, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


@each_reduction
def test_gradients_for_each_sample_under_vmap(reduction):
    (x, weight, _), target = head((3, 4), 8, 7), torch.randint(7, (3, 4))

    def for_each_sample(function):
        def loss(weight, x, target):
            return function(x, weight, target, reduction=reduction).sum()

        return torch.vmap(torch.func.grad(loss), (None, 0, 0))(weight, x, target)

    assert_close(for_each_sample(linear_cross_entropy), for_each_sample(eager_head))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_opcheck(reduction):
    x, weight, bias = (p.requires_grad_() for p in head((2, 5), 8, 7))
    options = {"linear_bias": bias, "weight": torch.rand(7), "reduction": reduction}
    arguments = x, weight, targets((2, 5), 7)
    torch.library.opcheck(torch.ops.singe.linear_cross_entropy, arguments, options)


@on("portable", "cuda")
@pytest.mark.usefixtures("fresh_compiler")
def test_both_losses_compile_for_any_number_of_tokens(device):
    def losses(x, weight, target, fused=linear_cross_entropy, plain=singe_ops.cross_entropy):
        each = fused(x, weight, target, reduction="none", softcap=3.0)
        return each.square().sum() + fused(x, weight, target) + plain(x @ weight.T, target)

    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(losses, fullgraph=True, dynamic=True, backend=compiler)
    for tokens, stance in [(5, "default"), (9, "fail_on_recompile")]:
        target, tensors = targets((tokens,), 11, device), head((tokens,), 8, 11, device=device)[:2]
        eager = functools.partial(losses, target=target, fused=eager_head, plain=eager_loss)
        with torch.compiler.set_stance(stance):
            actual = loss_and_gradients(functools.partial(compiled, target=target), tensors)
        assert_close(actual, loss_and_gradients(eager, tensors))


@on("cuda")
def test_a_cuda_graph_holds_both_passes(device):
    tensors, target = head((64,), 32, 1001, torch.bfloat16, device), targets((64,), 1001, device)
    function, _ = both(linear_cross_entropy, target)
    loss_and_gradients(function, tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = loss_and_gradients(function, tensors)
    target.copy_(targets((64,), 1001, device))
    graph.replay()
    assert_close(results, loss_and_gradients(function, tensors), rtol=0, atol=0)


def test_the_module_trains_its_head_and_exports():
    module = singe_ops.nn.LinearCrossEntropyLoss(8, 11, bias=True, label_smoothing=0.1, softcap=2.0)
    x, target = torch.randn(6, 8), targets((6,), 11)
    _, eager = both(None, target, label_smoothing=0.1, softcap=2.0)
    loss, _, *gradients = loss_and_gradients(eager, [x, *module.parameters()])
    assert_close(torch.autograd.grad(module(x, target), list(module.parameters())), gradients)
    assert_close(torch.export.export(module, (x, target)).module()(x, target), loss)


X, WEIGHT, TARGET = torch.zeros(3, 4), torch.zeros(5, 4), torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": X[0, 0]}, RuntimeError, "0-d"),
        ({"linear_weight": WEIGHT[0]}, RuntimeError, r"\[classes, hidden\]"),
        ({"linear_weight": WEIGHT.t()}, RuntimeError, "linear_weight"),
        ({"linear_weight": WEIGHT.half()}, RuntimeError, "like input"),
        ({"linear_bias": WEIGHT[0]}, RuntimeError, "linear_bias"),
        ({"target": TARGET[None]}, ValueError, r"target of shape \[3\]"),
        ({"target": TARGET + 3}, IndexError, "but got 5"),
        ({"weight": torch.ones(5, requires_grad=True)}, RuntimeError, "no derivative"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=f"linear_cross_entropy: .*{message}"):
        linear_cross_entropy(**{"input": X, "linear_weight": WEIGHT, "target": TARGET} | changes)
