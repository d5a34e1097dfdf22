"""Under `vmap`, each sample gets what the op's reference gives it, without a loop over samples."""

import itertools

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from singe_ops._ops.catalog import INFERENCE_ONLY, overload_named
from singe_ops._program.lowering import is_program
from singe_ops._torch.vmap.rules import RULES
from tests.support.backends import on, share
from tests.support.compare import about
from tests.support.dispatch import (
    SingeCalls,
    registered_overloads,
    without_the_loop_over_samples,  # noqa: F401
)
from tests.support.tensors import Maker
from tests.table import each_op
from tests.table.leaves import as_function, smooth_samples, without_nans

SIZE = 3


def families(op, size=SIZE):
    """For each of the op's samples, `size` of them that differ only in their values."""
    makers = [Maker(op.dtypes[0], op.domain) for _ in range(size)]
    for seed, make in enumerate(makers):
        make.generator.manual_seed(seed)
    return list(zip(*map(op.sampler, makers), strict=True))


def choices(op, sample):
    """Which of the tensors to map over: every subset that holds those that are written."""
    written = [any(x is y for y in op.updated(sample)) for x in sample.tensors]
    subsets = itertools.product(*[[True] if must else [True, False] for must in written])
    return share(filter(any, subsets), "any", op.label, any=15)


def members_of(family, mapped):
    """The samples that a batch stands for: the first lends all others what is not mapped over."""
    shared = family[0].tensors
    return [
        member.with_tensors(
            x if maps else y for x, y, maps in zip(member.tensors, shared, mapped, strict=True)
        )
        for member in family
    ]


def stack_of(members, in_dims, device):
    columns = zip(*(member.tensors for member in members), strict=True)
    return [
        (column[0] if dim is None else torch.stack(column, dim)).to(device, copy=True)
        for column, dim in zip(columns, in_dims, strict=True)
    ]


def in_dims_of(sample, mapped, turn):
    pairs = enumerate(zip(sample.tensors, mapped, strict=True))
    return tuple((turn * (n + 1)) % (x.dim() + 1) if maps else None for n, (x, maps) in pairs)


def on_tensors(op, sample):
    return lambda *tensors: op.outcome(op.function, sample.with_tensors(tensors))


def assert_samples(op, results, members):
    for index, member in enumerate(members):
        for actual, expected in zip(results, op.expected(member), strict=True):
            op.assert_values(actual[index], expected)


def test_every_overload_has_a_rule():
    for name in registered_overloads():
        assert torch._C._dispatch_has_kernel_for_dispatch_key(name, "FuncTorchBatched")
        op = overload_named(name)
        assert [is_program(op), op._opname in RULES, op._opname in INFERENCE_ONLY].count(True) == 1


def check_batches(op, backend, device):
    cases = [(family, m) for family in families(op, 2) for m in choices(op, family[0])]
    for turn, (family, mapped) in enumerate(share(cases, backend, op.label, emulator=1, cuda=2)):
        members, in_dims = members_of(family, mapped), in_dims_of(family[0], mapped, turn)
        with about(f"{family[0]} over {in_dims}"):
            function = vmap(on_tensors(op, family[0]), in_dims)
            assert_samples(op, function(*stack_of(members, in_dims, device)), members)


@on("portable", "cuda")
@each_op()
def test_any_arguments_along_any_dims(op, backend, device):
    check_batches(op, backend, device)


@on("emulator")
@each_op(lambda op: op.label in ("masked_fill_", "argmax", "masked_softmax", "rope", "kv_append"))
def test_batches_in_emulated_kernels(op, backend, device):
    check_batches(op, backend, device)


@each_op()
def test_a_batch_takes_one_call(op):
    for family in families(op):
        mapped = [True] * len(family[0].tensors)
        in_dims = in_dims_of(family[0], mapped, 0)
        stacks = stack_of(members_of(family, mapped), in_dims, "cpu")
        with SingeCalls() as calls:
            vmap(on_tensors(op, family[0]), in_dims)(*stacks)
        assert calls.count == 1, family[0]


@each_op()
def test_nested_maps(op):
    """The outer one maps over all the tensors, and the inner one over each subset."""
    family = families(op, 2 * SIZE)[0]
    for mapped in choices(op, family[0]):
        in_dims = in_dims_of(family[0], mapped, 1)
        halves = [members_of(family[:SIZE], mapped), members_of(family[SIZE:], mapped)]
        inner_stacks = [stack_of(members, in_dims, "cpu") for members in halves]
        stacks = [torch.stack(pair, -1) for pair in zip(*inner_stacks, strict=True)]
        with about(in_dims):
            results = vmap(vmap(on_tensors(op, family[0]), in_dims), -1)(*stacks)
            assert_samples(op, [x.flatten(0, 1) for x in results], halves[0] + halves[1])


@each_op(lambda op: op.has_out)
def test_out(op):
    for turn, family in enumerate(families(op, 2)):
        sample = family[0]
        (model,) = op.expected(sample)

        def write(out, *tensors, sample=sample):
            assert sample.with_tensors(tensors).apply(op.function, out=out) is out
            return out

        for maps in (True, False):
            mapped = [maps] * len(sample.tensors)
            members, in_dims = members_of(family, mapped), in_dims_of(sample, mapped, turn)
            out = model.new_zeros((*model.shape, 2))
            with about(f"{sample} over {in_dims}"):
                vmap(write, (-1, *in_dims))(out, *stack_of(members, in_dims, "cpu"))
                assert_samples(op, [out.movedim(-1, 0)], members)


@each_op(lambda op: op.updates or op.has_out)
def test_a_destination_must_be_mapped_over(op):
    family = families(op)[0]
    sample = family[0]
    mapped = [not any(x is y for y in op.updated(sample)) for x in sample.tensors]
    in_dims = in_dims_of(sample, mapped, 0)
    out = {} if op.updates else {"out": op.expected(sample)[0]}
    function = vmap(lambda *xs: sample.with_tensors(xs).apply(op.function, **out), in_dims)
    with pytest.raises(RuntimeError, match="expected vmap to map over the destination"):
        function(*stack_of(family, in_dims, "cpu"))


@each_op()
def test_an_empty_batch(op):
    sample = op.samples()[0]
    stacks = [x.new_empty(0, *x.shape) for x in sample.tensors]
    results = vmap(on_tensors(op, sample))(*stacks)
    for result, model in zip(results, op.expected(sample), strict=True):
        assert (result.shape, result.dtype) == ((0, *model.shape), model.dtype)


def as_vector(op, sample):
    """The call as a function from its float64 tensors to one vector, and those tensors."""
    function, leaves = as_function(op, sample)

    def vector(*inputs):
        return torch.cat([result.flatten() for result in function(*inputs)])

    return vector, tuple(leaf.detach() for leaf in leaves)


def slope(function, inputs, directions, step=1e-6):
    """By central differences."""
    ahead, behind = (
        function(*(x + sign * step * d for x, d in zip(inputs, directions, strict=True)))
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


def along(jacobians, directions):
    pairs = zip(jacobians, directions, strict=True)
    return sum(j.reshape(*j.shape[: j.dim() - d.dim()], d.numel()) @ d.flatten() for j, d in pairs)


def differentiable_samples(op, backend, **most):
    samples = [without_nans(s) for s in smooth_samples(op) if s.tensors[0].numel()]
    return share(samples, backend, op.label, **most)


@on("portable", "cuda")
@each_op(lambda op: op.differentiable)
def test_jacobians_agree_with_finite_differences(op, backend, device):
    for sample in differentiable_samples(op, backend, portable=4, cuda=1):
        function, inputs = as_vector(op, sample.to(device))
        directions, every = [*map(torch.randn_like, inputs)], tuple(range(len(inputs)))
        expected = slope(function, inputs, directions)
        for jacobian in (jacrev, jacfwd):
            with about(f"{jacobian.__name__} at {sample}"):
                actual = along(jacobian(function, every)(*inputs), directions)
                assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def as_loss(op, sample):
    function, inputs = as_vector(op, sample)
    return lambda *inputs: function(*inputs).tanh().sum(), inputs


@each_op(lambda op: op.differentiable)
def test_hessians_agree_with_finite_differences(op):
    for sample in differentiable_samples(op, "portable", portable=1):
        loss, inputs = as_loss(op, sample)
        directions, every = [*map(torch.randn_like, inputs)], tuple(range(len(inputs)))
        with about(sample):
            for index, row in enumerate(hessian(loss, every)(*inputs)):
                expected = slope(grad(loss, index), inputs, directions)
                assert_close(along(row, directions), expected, rtol=1e-4, atol=1e-5)


@each_op(lambda op: op.differentiable)
def test_gradients_for_each_sample_and_through_a_batch(op):
    for sample in differentiable_samples(op, "portable", portable=2):
        loss, inputs = as_loss(op, sample)
        every = tuple(range(len(inputs)))
        stacks = [torch.stack([x, x * 1.01, x * 0.98]).requires_grad_() for x in inputs]
        total = sum(loss(*member) for member in zip(*stacks, strict=True))
        expected = torch.autograd.grad(total, stacks, materialize_grads=True)
        with about(sample):
            assert_close(vmap(grad(loss, every))(*stacks), expected)
            through = vmap(loss)(*stacks).sum()
            assert_close(torch.autograd.grad(through, stacks, materialize_grads=True), expected)
