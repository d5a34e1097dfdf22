"""Under autocast, an op or a fused function has the dtypes that torch's own ops would give."""

import functools
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import singe_ops
from singe_ops import fuse
from singe_ops._torch.autocast import _RULES
from tests.support.compare import about
from tests.support.dispatch import autocast, registered_overloads
from tests.support.fusible import BINARY, UNARY
from tests.support.losses import eager_head
from tests.table import each_op, op_named
from tests.table.op import tensors_in

HALVES = (torch.bfloat16, torch.float16)


@pytest.fixture(params=["cpu", "fake cuda", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request):
    """A type of device. Fake tensors show the dtypes of CUDA without a GPU."""
    with FakeTensorMode(allow_non_fake_inputs=True) if "fake" in request.param else nullcontext():
        yield request.param.removeprefix("fake ")


def dtypes_of(results):
    return [result.dtype for result in tensors_in(results)]


def softmax(x, *args, **kwargs):
    return x.softmax(-1)


def rms_norm(x, *args, **kwargs):
    return F.rms_norm(x, x.shape[-1:])


def pad(x, pad, mode="constant", value=None):
    """On a tensor of the one rank that torch takes for these amounts."""
    dims = len(pad) // 2
    return F.pad(x.new_empty((1,) + (8,) * dims), pad, mode) if dims else x


def reduction(function):
    return lambda x, *args, dtype=None, **kwargs: function(x, dtype=dtype)


def on_tensors(function):
    """For a function of torch that takes no numbers, or has no kernel for some layouts."""

    def counterpart(*args, **kwargs):
        like = next(x for x in args if torch.is_tensor(x))
        return function(*(x if torch.is_tensor(x) else like.new_empty(()) for x in args))

    return counterpart


# What a user of torch would write, for each op that some version's autocast may treat specially.
COUNTERPARTS = {
    "sum": reduction(torch.sum),
    "prod": reduction(torch.prod),
    "nansum": reduction(torch.nansum),
    "mean": reduction(torch.mean),
    "nanprod": reduction(lambda x, dtype: x.nan_to_num(1).prod(dtype=dtype)),
    "sum_square": reduction(lambda x, dtype: x.square().sum(dtype=dtype)),
    "vector_norm": reduction(torch.linalg.vector_norm),
    "logsumexp": lambda x, *args, **kwargs: x.logsumexp(-1),
    "pow": torch.pow,
    "atan2": on_tensors(torch.atan2),
    "squared_difference": lambda a, b: (a - b) ** 2,
    "masked_softmax": softmax,
    "softmax": lambda x, dim=-1, dtype=None: x.softmax(dim, dtype=dtype),
    "log_softmax": lambda x, dim=-1, dtype=None: x.log_softmax(dim, dtype=dtype),
    "layer_norm": lambda x, *args, **kwargs: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": rms_norm,
    "add_rms_norm": lambda x, residual, *args, **kwargs: (rms_norm(x + residual), x + residual),
    "pad": pad,
    "linear_cross_entropy": eager_head,
    "concat": lambda tensors, dim=0: torch.cat([x.new_empty(1) for x in tensors]),
}

each_op_of_halves = each_op(lambda op: torch.bfloat16 in op.dtypes)


@pytest.fixture
def samples(op):
    """Made before any fake mode starts."""
    return {dtype: op.samples(dtype) for dtype in (*HALVES, torch.float32, torch.float64)}


@each_op_of_halves
def test_dtypes_are_those_of_the_counterpart(op, samples, place):
    counterpart = COUNTERPARTS.get(op.name)
    for dtype, every in samples.items():
        for sample in every if counterpart and dtype == torch.bfloat16 else every[:1]:
            sample = sample.map(lambda x: torch.zeros(x.shape, dtype=x.dtype, device=place))
            expected = dtypes_of(sample.apply(op.function))
            with autocast(place, dtype if dtype in HALVES else torch.bfloat16), about(sample):
                expected = dtypes_of(sample.apply(counterpart)) if counterpart else expected
                assert dtypes_of(sample.apply(op.function)) == expected


@pytest.mark.parametrize("key", ["AutocastCPU", "AutocastCUDA"])
def test_only_what_torch_has_a_rule_for_pays_for_one(key):
    def has_rule(name):
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)

    ruled = {name[7:].partition(".")[0] for name in registered_overloads() if has_rule(name)}
    of_torch = {
        name[6:].partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and has_rule(name)
    }
    every = {name[7:].partition(".")[0] for name in registered_overloads()}
    assert every & of_torch <= ruled <= COUNTERPARTS.keys() - {"nansum", "mean", "concat"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def real_place(request):
    return request.param


def widened(sample):
    return sample.map(lambda x: x.float() if x.dtype in HALVES else x)


def with_gradients(function, sample):
    sample = sample.map(lambda x: x.detach().requires_grad_(x.is_floating_point()))
    result = tensors_in(sample.apply(function))[0]
    leaves = [x for x in sample.tensors if x.requires_grad]
    weights = torch.arange(result.numel()).remainder(4).view(result.shape).to(result)
    return result, torch.autograd.grad(result, leaves, weights)


@each_op(lambda op: op.name in _RULES)
def test_a_widened_result_has_the_precision_of_float32(op, real_place):
    sample = op.samples(torch.bfloat16)[0]
    with autocast(real_place):
        result, gradients = with_gradients(op.function, sample.to(real_place))
    if result.dtype == torch.float32:
        sample = widened(sample)
    op.assert_values(result, op.expected(sample)[0])
    _, expected = with_gradients(op.function, widened(sample))
    for gradient, wide in zip(gradients, expected, strict=True):
        assert_close(gradient.cpu(), wide.bfloat16(), rtol=2**-5, atol=2**-8)


@pytest.mark.parametrize("name", ["sum", "vector_norm_2", "logsumexp", "pow", "squared_difference"])
def test_widening_takes_no_pass_of_its_own(name):
    op = op_named(name)
    sample = op.samples(torch.bfloat16)[0]
    with FakeTensorMode():
        tensors = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in sample.tensors]
    with autocast("cuda"):
        function = make_fx(lambda *xs: sample.with_tensors(xs).apply(op.function))
        nodes = function(*tensors).graph.nodes
    (call,) = [node for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert dtypes_of(call.meta["val"]) == [torch.float32]


def test_a_destination_and_another_device_are_left_alone():
    x = torch.ones(3, dtype=torch.bfloat16)
    with autocast("cpu"):
        assert singe_ops.prod(x, out=x.new_empty(())).dtype == torch.bfloat16
    with autocast("cuda"):
        assert singe_ops.prod(x).dtype == fuse(torch.prod)(x).dtype == torch.bfloat16


def test_an_op_without_a_rule_takes_the_other_half(real_place):
    """Off CUDA these are made of ATen's `cat`, whose own rule refuses it."""
    x = torch.ones(1, 2, 3, 8, dtype=torch.float16, device=real_place)
    angles = x[0, 0, :, :4]
    with autocast(real_place, torch.bfloat16):
        results = [singe_ops.concat([x, x]), *singe_ops.rope(x, x, angles, angles, rotary_dim=8)]
    assert dtypes_of(results) == [torch.float16] * 3


def test_rules_apply_beneath_vmap(place):
    x = torch.ones(3, 4, dtype=torch.bfloat16, device=place)
    with autocast(place):
        for ours, theirs in [(singe_ops.prod, torch.prod), (singe_ops.logsumexp, torch.logsumexp)]:
            assert torch.vmap(functools.partial(ours, dim=0))(x).dtype == theirs(x, 1).dtype


def in_place(a, b):
    return a.clone().exp_().pow_(b), torch.log(a, out=b.clone())


def partly_without_autocast(a, b):
    with torch.autocast(a.device.type, enabled=False):
        narrow = a.exp()
    return narrow, b.exp()


FUNCTIONS = [
    *(lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()),
    *(getattr(torch, name) for name in BINARY.split()),
    *(
        lambda a, b, name=name: getattr(a, name)(0)
        for name in ("sum", "mean", "prod", "nansum", "amax", "logsumexp", "norm")
    ),
    lambda a, b: (1 / a, 2**a, a**2, a / 2, 2 // a, F.silu(a), F.gelu(a), torch.special.expm1(a)),
    lambda a, b: (a.addcmul(a, b), torch.addcdiv(a, tensor1=b, tensor2=a), a.lerp(a, 0.5)),
    lambda a, b: (torch.linalg.vector_norm(a), a.sum(dtype=a.dtype), a.prod(dtype=torch.float64)),
    lambda a, b: (a.int().sum(), a.double().prod()),
    lambda a, b: (
        singe_ops.squared_difference(a, b),
        singe_ops.sum_square(a),
        singe_ops.nanprod(a),
    ),
    in_place,
    partly_without_autocast,
]


def test_a_fused_function_has_the_dtypes_of_the_unfused_one(place):
    half = torch.ones(4, dtype=torch.bfloat16, device=place)
    scalar = torch.ones((), device=place)
    for (index, function), other in itertools.product(enumerate(FUNCTIONS), [half, scalar]):
        if function is not in_place or other is half:
            with autocast(place), about(f"function {index} with {other.dtype}"):
                assert dtypes_of(fuse(function)(half, other)) == dtypes_of(function(half, other))


def exp_and_product(x):
    return x.exp(), x.prod()


def test_a_fused_function_follows_the_state_and_the_device():
    fused = fuse(exp_and_product)
    calls = list(itertools.product(["cpu", "cuda"], ["cpu", "cuda", None]))
    with FakeTensorMode():
        for device, state in itertools.chain(*itertools.product(calls, calls)):
            x = torch.ones(3, dtype=torch.bfloat16, device=device)
            with autocast(state) if state else nullcontext():
                assert dtypes_of(fused(x)) == dtypes_of(exp_and_product(x))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled(real_place):
    fused = fuse(exp_and_product)

    def ours(x):
        with torch.autocast(real_place, torch.bfloat16):
            inside = fused(x), singe_ops.prod(x)
        return inside, fused(x), singe_ops.prod(x), singe_ops.pow(x, 2.5)

    def theirs(x):
        with torch.autocast(real_place, torch.bfloat16):
            inside = exp_and_product(x), x.prod()
        return inside, exp_and_product(x), x.prod(), x**2.5

    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    x = torch.rand(5, device=real_place).bfloat16()
    for enabled in (False, True):
        with torch.autocast(real_place, torch.bfloat16, enabled):
            assert_close(compiled(x), theirs(x), rtol=2**-5, atol=0)


def test_the_norm_module_has_the_dtype_of_torchs(place):
    x = torch.ones(2, 8, dtype=torch.bfloat16, device=place)
    options = {"dtype": torch.bfloat16, "device": place}
    with torch.no_grad(), autocast(place):
        assert (
            singe_ops.nn.RMSNorm(8, **options)(x).dtype == torch.nn.RMSNorm(8, **options)(x).dtype
        )
