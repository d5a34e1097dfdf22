"""Derivatives agree with finite differences, to second order and in forward mode."""

import torch

from tests.support.backends import on, share
from tests.support.compare import about, assert_within
from tests.table import each_op
from tests.table.leaves import as_function, smooth_samples, without_nans

each_differentiable_op = each_op(lambda op: op.differentiable)


def chosen(op, backend, **most):
    samples = [without_nans(sample) for sample in smooth_samples(op)]
    if backend != "portable":
        samples = [sample for sample in samples if sample.tensors[0].numel() > 1]
    assert samples
    return share(samples, backend, op.label, **most)


@each_differentiable_op
def test_gradients_and_tangents(op, backend, device):
    for sample in chosen(op, backend, emulator=1, cuda=1):
        with about(sample):
            torch.autograd.gradcheck(
                *as_function(op, sample.to(device)),
                check_forward_ad=backend != "emulator",  # one more program, for the same kernels
                fast_mode=True,
            )


def check_second_derivatives(op, samples, device):
    for sample in samples:
        # Both options mistake one gradient for another if one is a constant, for torch's ops too.
        has_constant = op.name == "copy_" or any(x.shape == (0,) for x in sample.tensors)
        with about(sample):
            torch.autograd.gradgradcheck(
                *as_function(op, sample.to(device)),
                check_fwd_over_rev=not has_constant,
                fast_mode=not has_constant,
            )


@each_differentiable_op
def test_second_derivatives(op):
    check_second_derivatives(op, chosen(op, "portable"), "cpu")


@on("cuda")
@each_op(lambda op: op.label in ("pad_reflect", "hypot", "prod", "rope", "rms_norm"))
def test_second_derivatives_in_kernels(op, device):
    """One op of each engine: the formulas are those tested above, and cost a dozen kernels."""
    check_second_derivatives(op, chosen(op, "cuda", cuda=1), device)


def gradients_of(op, sample):
    sample = sample.map(lambda x: x.detach().requires_grad_(x.is_floating_point()))
    leaves = [tensor for tensor in sample.tensors if tensor.requires_grad]
    results = op.outcome(op.function, sample.map(torch.clone))
    weights = [torch.arange(r.numel()).remainder(4).view(r.shape).to(r) for r in results]
    return torch.autograd.grad(results, leaves, weights, materialize_grads=True)


@on("portable", "cuda")
@each_differentiable_op
def test_half_gradients_are_the_float32_ones_rounded(op, device):
    sample = op.samples(torch.bfloat16)[0].to(device)
    widened = op.samples(torch.float32)[0].with_tensors(
        x.float() if x.is_floating_point() else x for x in sample.tensors
    )
    pairs = zip(gradients_of(op, sample), gradients_of(op, widened), strict=True)
    for narrow, wide in pairs:
        assert narrow.dtype == torch.bfloat16
        # A derivative may start from the rounded result.
        torch.testing.assert_close(narrow.float(), wide, rtol=2**-5, atol=2**-8)


@each_op(lambda op: not op.differentiable and not op.updates)
def test_a_result_without_a_derivative_needs_no_gradient(op):
    sample = op.samples()[0].map(lambda x: x.requires_grad_(x.is_floating_point()))
    assert not any(result.requires_grad for result in op.outcome(op.function, sample))


@each_op(lambda op: op.differentiable and not op.updates)
def test_torch_func_agrees_with_autograd(op):
    function, leaves = as_function(op, without_nans(smooth_samples(op)[0]))

    def loss(*inputs):
        return sum(result.sin().sum() for result in function(*inputs))

    expected = torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)
    inputs = tuple(leaf.detach() for leaf in leaves)
    gradients = torch.func.grad(loss, tuple(range(len(inputs))))(*inputs)
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_within(gradient, wanted)
    _, slope = torch.func.jvp(loss, inputs, expected)
    torch.testing.assert_close(slope, sum(gradient.square().sum() for gradient in expected))
