"""Programs that hold rows: with any combiner, over several dims, and across a cluster."""

import pytest
import torch
from torch.testing import assert_close

import singe_ops
from tests.support.backends import on_kernels
from tests.support.compare import assert_same_bits

# From a program's line to the same in torch, along the last dim.
REDUCTIONS = {
    "logsumexp %1": torch.logsumexp,
    "argmax %1": torch.argmax,
    "argmin %1": torch.argmin,
    "vector_norm %1 %2": lambda x, dim: torch.linalg.vector_norm(x, 2.5, dim),
    "any %1": torch.any,
    "all %1": torch.all,
}


def run_as_one_launch(program, *tensors):
    def function(*tensors):
        return torch.ops.singe.fused(program, tensors, [])

    assert singe_ops.plan(function, *tensors, arch="sm_90").family == "row"
    return [result.cpu() for result in function(*tensors)]


@on_kernels
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "length"), [("float32", 24), ("float64", 1001), ("float32", 17000)]
)
def test_every_combiner_in_one_kernel(dtype, length, device):
    lines = [f"singe-program 2 {dtype}", f"%0 = tensor {dtype}", "%1 = round %0"]
    lines += ["%2 = constant float64 2.5"]
    lines += [f"%{n} = {reduction} -1" for n, reduction in enumerate(REDUCTIONS, 3)]
    lines += ["%9 = sub %1 %3", *(f"output %{n} -1" for n in range(3, 9)), "output %9", ""]
    x = torch.randn(4, length, dtype=getattr(torch, dtype)) * 3
    x[1], x[2] = 0, x[2].abs() + 1
    x[3, [5, length - 1]] = torch.nan
    whole = x.round().double()

    *results, shifted = run_as_one_launch("\n".join(lines), x.to(device))
    for result, reduction in zip(results, REDUCTIONS.values(), strict=True):
        assert_close(result, reduction(whole, -1).to(result.dtype), equal_nan=True)
    assert_close(shifted, whole.log_softmax(-1).to(x.dtype), equal_nan=True)


@on_kernels
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "order", "dims"),
    [
        pytest.param((3, 4, 5, 64), (0, 1, 2, 3), (-2, -1), id="groups_of_planes"),
        pytest.param((3, 4, 6, 50), (0, 3, 1, 2), (-2, -1), id="groups_of_pixels"),
        pytest.param((5, 3, 8, 8), (0, 1, 2, 3), (-4, -2, -1), id="a_channel_of_each_sample"),
        pytest.param((2, 64, 5, 7), (0, 2, 3, 1), (-2, -1), id="rows_side_by_side"),
        pytest.param((1, 2, 10, 1700), (0, 3, 1, 2), (-2, -1), id="cluster"),
    ],
)
def test_a_row_may_span_several_dims(shape, order, dims, device):
    program = (
        "singe-program 2 float32\n%0 = tensor float32\n%1 = tensor float32\n"
        f"%2 = mean %0 {' '.join(map(str, dims))}\n%3 = sub %0 %2\n%4 = mul %3 %1\n"
        "output %4\noutput %2\n"
    )
    x = torch.empty_permuted(shape, order).normal_()
    weight = torch.randn(*shape[1:3], 1)
    centred, mean = run_as_one_launch(program, x.to(device), weight.to(device))
    expected = x.double().mean(dims, keepdim=True)
    assert_close(mean, expected.float())
    assert_close(centred, ((x - expected) * weight).float())


@pytest.mark.parametrize(("arch", "launches"), [("sm_80", 3), ("sm_90", 1)])
def test_a_vocabulary_is_read_once_where_there_are_clusters(arch, launches):
    logits = torch.empty(64, 262144, dtype=torch.bfloat16, device="meta")
    assert len(singe_ops.plan("softmax", logits, arch=arch).launches) == launches


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(device):
    x = 1e4 + torch.randn(4, 1000)
    exact = torch.nn.functional.layer_norm(x.double(), [1000])
    assert (singe_ops.layer_norm(x.to(device)).cpu() - exact).abs().max() < 2e-3


@on_kernels
@pytest.mark.parametrize("middle", ["neg {}", "mean {} -1"])
def test_a_long_program_runs_in_sections(middle, device):
    """Its backward pass is long enough, and reads each value of the forward one again."""
    steps = ["mul {} %1", "sin {}"] * 90 + [middle, "add {} %0"] + ["mul {} %1", "sin {}"] * 90
    lines = [f"%{n + 2} = {step.format(f'%{n + 1 if n else 0}')}" for n, step in enumerate(steps)]
    header = ["singe-program 2 float64", "%0 = tensor float64", "%1 = tensor float64"]
    program = "\n".join([*header, *lines, f"output %{len(steps) + 1}", ""])

    def in_torch(x, y):
        value = x
        for half in range(2):
            for _ in range(90):
                value = (value * y).sin()
            if half == 0:
                value = x + (value.mean(-1, keepdim=True) if "mean" in middle else -value)
        return value

    x, y = (1 + torch.rand(2, 3, 8, dtype=torch.float64) / 9).requires_grad_()
    (result,) = torch.ops.singe.fused(program, [x.to(device), y.to(device)], [])
    expected = torch.autograd.grad(in_torch(x, y).sum(), [x, y])
    assert_close(torch.autograd.grad(result.sum(), [x, y]), expected, atol=0, rtol=1e-9)


@on_kernels
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("scale_shape", "shift_shape", "order"),
    [
        pytest.param((3, 1, 1, 64), (3, 1, 1, 64), (0, 1, 2, 3), id="each_sample"),
        pytest.param((3, 1, 1, 64), (64,), (2, 0, 1, 3), id="one_of_each_kind"),
        pytest.param((3, 1, 1, 64), (2, 1, 64), (1, 2, 0, 3), id="different_dims"),
        pytest.param((1, 37, 64), (64,), (0, 1, 2, 3), id="few_rows_each"),
    ],
)
def test_a_sum_over_rows_may_keep_dims(scale_shape, shift_shape, order, device):
    def modulate(x, scale, shift):
        return torch.nn.functional.layer_norm(x, [64]) * scale + shift

    x = torch.empty_permuted((3, 2, 37, 64), order).normal_()
    inputs, incoming = (x, torch.randn(scale_shape), torch.randn(shift_shape)), torch.randn(x.shape)
    leaves = [each.to(device).requires_grad_() for each in inputs]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    gradients = torch.autograd.grad(singe_ops.fuse(modulate)(*leaves), leaves, incoming.to(device))
    expected = torch.autograd.grad(modulate(*exact), exact, incoming.double())
    assert_close(gradients, expected, check_dtype=False, check_device=False, atol=1e-4, rtol=1e-5)


@on_kernels
def test_a_division_by_a_rows_value_has_the_bits_of_any_other(device):
    program = "singe-program 2 float32\n%0 = tensor float32\n%1 = tensor float32\n"
    program += "%2 = amax %1 -1\n%3 = div %0 %2\noutput %3\n"
    special = torch.tensor([0, -0.0, torch.inf, torch.nan, 1e-45, 1e-30, 3e38, 2 - 2**-23])
    x, divisors = torch.randn(400, 64), torch.randn(400, 1) + 1
    x[100:200] *= 2.0 ** torch.randint(-70, 70, (100, 1))
    divisors[150:250] *= 2.0 ** torch.randint(-70, 70, (100, 1))
    x[300:364, 0], divisors[300:364, 0] = torch.cartesian_prod(special, special).T
    (result,) = run_as_one_launch(program, x.to(device), divisors.repeat(1, 64).to(device))
    assert_same_bits(result.nan_to_num(), (x / divisors).nan_to_num())
