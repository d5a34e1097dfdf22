"""Inference mode, checkpointing, deterministic mode and the profiler treat ops as built-in ones."""

import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.backends import on
from tests.support.compare import assert_same_bits
from tests.support.dispatch import SingeCalls
from tests.table import each_op
from tests.table.leaves import as_function, smooth_samples, without_nans

on_devices = on("portable", "cuda")
each_differentiable_op = each_op(lambda op: op.differentiable)


@on_devices
@each_op()
def test_inference_mode_makes_inference_tensors(op, device):
    sample = op.samples()[0]
    trained = sample.to(device)
    if not op.updates:
        trained = trained.map(lambda x: x.requires_grad_(x.is_floating_point()))
    with torch.inference_mode():
        for given in (trained, sample.to(device)):
            results = op.outcome(op.function, given)
            op.assert_outcome(results, sample)
            for result in results:
                is_new = not any(result is x for x in given.tensors)
                assert not result.requires_grad
                assert result.is_inference() == (is_new or given is not trained)


@each_op()
def test_inference_tensors_can_be_read_but_not_written_afterwards(op):
    sample = op.samples()[0]
    with torch.inference_mode():
        given = sample.to("cpu")
    if op.updates:
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            given.apply(op.function)
        assert_close(given.tensors, sample.tensors)
    else:
        results = op.outcome(op.function, given)
        op.assert_outcome(results, sample)
        assert not any(result.is_inference() for result in results)


@each_op(lambda op: op.label in ("mul", "rope", "fused"))
def test_an_inference_tensor_cannot_be_saved(op):
    sample = op.samples()[0]
    first, *others = sample.tensors
    with torch.inference_mode():
        others = [x.clone() for x in others]
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        sample.with_tensors([first.requires_grad_(), *others]).apply(op.function)


def as_loss(op, device):
    function, leaves = as_function(op, without_nans(smooth_samples(op)[0]).to(device))
    # The op reads intermediates, and its results are read, so that both have to come back.
    return lambda *xs: sum(y.sin().sum() for y in function(*(x * 1 for x in xs))), leaves


def saving_singe_ops(context, overload, *args, **kwargs):
    return overload.namespace == "singe" and not overload._schema.is_mutable


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, saving_singe_ops),
    },
}


@on_devices
@each_differentiable_op
def test_checkpointing_recomputes_unless_told_to_save(op, device):
    loss, leaves = as_loss(op, device)

    def backward(total):
        for leaf in leaves:
            leaf.grad = None
        with SingeCalls() as calls:
            total.backward()
        return [leaf.grad for leaf in leaves], calls.count

    expected, usual_count = backward(loss(*leaves))
    for kind, options in CHECKPOINTS.items():
        gradients, count = backward(checkpoint(loss, *leaves, **options))
        assert_close(gradients, expected, rtol=0, atol=0)
        assert count == usual_count + (kind != "selective" or bool(op.updates)), kind


@pytest.fixture
def deterministic_mode():
    """It also fills new memory with NaN, which shows any element that an op leaves unwritten."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@on_devices
@each_op()
@pytest.mark.usefixtures("deterministic_mode")
def test_deterministic_mode_refuses_nothing(op, device):
    op.check(op.samples()[0], device)
    if op.differentiable:
        loss, leaves = as_loss(op, device)
        runs = [torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True) for _ in "12"]
        for first, second in zip(*runs, strict=True):
            assert first.isfinite().all()
            assert_same_bits(first, second)


@each_op()
def test_the_profiler_names_the_op_its_shapes_and_its_backward(op):
    sample = op.samples()[0]
    loss, leaves = as_loss(op, "cpu") if op.differentiable else (None, [])
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        sample.apply(op.function)
        if op.differentiable:
            loss(*leaves).backward()
    events = profile.function_events
    call = next(event for event in events if event.name == f"singe::{op.name}")
    for tensor in filter(torch.is_tensor, sample.args):
        assert list(tensor.shape) in call.input_shapes
    assert any(event.name == f"singe::{op.name}_backward" for event in events) == op.differentiable
