"""`cross_entropy` against torch's, in float64 and beside eager's own errors."""

import functools
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import singe_ops
from singe_ops import cross_entropy
from tests.support.backends import on, share
from tests.support.compare import about
from tests.support.losses import (
    IGNORED,
    assert_as_accurate,
    eager_loss,
    loss_and_gradients,
    targets,
)
from tests.support.processes import run_python

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
REDUCTIONS = ("mean", "sum", "none")
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def both(target, weight=None, **options):
    return [
        functools.partial(function, target=target, weight=weight, **options)
        for function in (cross_entropy, eager_loss)
    ]


def assert_same(logits, target, weight=None, **options):
    actual, expected = (loss_and_gradients(f, [logits]) for f in both(target, weight, **options))
    assert_close(actual, expected, equal_nan=True)


def test_every_option_is_as_accurate_as_eager(backend, device):
    cases = itertools.product(DTYPES, REDUCTIONS, (False, True), (0.0, 0.1), (None, 5.0))
    for case in share(cases, backend, "options", emulator=3, cuda=18):
        dtype, reduction, is_weighted, smoothing, softcap = case
        logits = (3 * torch.randn(67, 203, device=device)).to(dtype)
        weight = torch.rand(203, device=device) if is_weighted else None
        options = {"reduction": reduction, "label_smoothing": smoothing, "softcap": softcap}
        upstream = torch.randn((67,) if reduction == "none" else (), device=device)
        with about(case):
            functions = both(targets((67,), 203, device), weight, **options)
            assert_as_accurate(*functions, [logits], upstream)


@on("portable", "cuda")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("offset", "spread"), [(0, 30), (-100, 3), (1000, 3)])
def test_large_logits_keep_the_digits_of_a_small_loss(device, dtype, offset, spread):
    logits = (offset + spread * torch.randn(64, 500, device=device)).to(dtype)
    for target in (logits.argmax(-1), targets((64,), 500, device)):
        assert_as_accurate(*both(target, reduction="none"), [logits])


@on("cuda")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [50_257, 128_256, 262_147])
def test_whole_vocabularies(device, dtype, classes):
    logits = (2 * torch.randn(130, classes, device=device)).to(dtype)
    assert_as_accurate(*both(targets((130,), classes, device), reduction="none"), [logits])


def test_any_layout_is_read_where_it_lies_and_left_alone(device):
    whole = torch.randn(40, 24, device=device, dtype=torch.bfloat16)
    before, target = whole.clone(), targets((24,), 19, device)[::2]
    for logits in (whole[3:15, 1:20], whole.t()[::2, 2:40:2], whole[0, :19].expand(12, 19)):
        assert_same(logits, target)
    assert torch.equal(whole, before)


@on("portable", "cuda")
@each_reduction
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_no_rows_and_no_targets_are_as_in_torch(device, reduction, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    for rows in (0, 5):
        target = torch.full((rows,), IGNORED, device=device)
        assert_same(torch.randn(rows, 7, device=device), target, **options)


@on("portable", "cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("special", [-math.inf, math.inf, math.nan, -1e30])
def test_special_logits_are_as_in_torch(device, dtype, special):
    logits = torch.randn(4, 9, device=device).to(dtype)
    logits[0, 1] = logits[1, 2] = logits[2, 0] = special  # the target, another, an ignored row
    assert_same(logits, torch.tensor([1, 1, IGNORED, 3], device=device), reduction="none")


@on("portable", "cuda")
def test_a_class_can_be_ignored_and_targets_can_be_bytes(device):
    logits, target = torch.randn(30, 4, device=device), torch.randint(4, (30,), device=device)
    assert_same(logits, target, ignore_index=2, label_smoothing=0.1)
    assert_close(cross_entropy(logits, target.byte()), eager_loss(logits, target))


@on("portable", "cuda")
def test_backward_twice_gives_the_same_and_keeps_the_logits(device):
    logits = torch.randn(6, 11, device=device, dtype=torch.bfloat16, requires_grad=True)
    before = logits.detach().clone()
    loss = cross_entropy(logits, targets((6,), 11, device))
    loss += 1  # as models add an auxiliary loss
    first, second = (torch.autograd.grad(loss, logits, retain_graph=True) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(logits, before)


@each_reduction
def test_second_and_forward_derivatives(reduction):
    logits = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    options = {"reduction": reduction, "label_smoothing": 0.2, "softcap": 2.0}
    function, _ = both(torch.tensor([1, IGNORED, 4, 0]), torch.rand(5).double(), **options)
    assert torch.autograd.gradcheck(function, logits, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, logits, check_fwd_over_rev=True)


@pytest.mark.parametrize("samples", [3, 0])
def test_gradients_for_each_sample_under_vmap(samples):
    logits, target = torch.randn(3, 4, 7), torch.randint(7, (3, 4))
    batch = logits[:samples], target[:samples]
    expected = torch.vmap(torch.func.grad_and_value(eager_loss))(logits, target)
    actual = torch.vmap(torch.func.grad_and_value(cross_entropy))(*batch)
    assert_close(actual, tuple(each[:samples] for each in expected))
    assert_close(torch.vmap(cross_entropy)(*batch), expected[1][:samples])


def test_half_logits_are_read_once_and_never_widened():
    logits = torch.empty(4096, 128_256, dtype=torch.bfloat16, device="meta")
    target = torch.empty(4096, dtype=torch.int64, device="meta")
    launches = singe_ops.plan(cross_entropy, logits, target).launches
    assert sum("tensor bfloat16" in x.program and x.blocks > 1000 for x in launches) == 1


@on("portable", "cuda")
def test_opcheck(device):
    logits = torch.randn(5, 7, device=device, requires_grad=True)
    arguments = logits, targets((5,), 7, device), torch.rand(7, device=device)
    torch.library.opcheck(torch.ops.singe.cross_entropy, arguments, {"label_smoothing": 0.1})


def test_the_module_has_the_state_and_the_loss_of_torchs():
    options = {"weight": torch.rand(7), "ignore_index": 3, "label_smoothing": 0.1}
    ours, theirs = singe_ops.nn.CrossEntropyLoss(**options), torch.nn.CrossEntropyLoss(**options)
    logits, target = torch.randn(20, 7), torch.randint(7, (20,))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(ours(logits, target), theirs(logits, target))


LOGITS, TARGET = torch.zeros(3, 5), torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": LOGITS[0]}, RuntimeError, r"shape \[rows, classes\]"),
        ({"input": LOGITS.long()}, NotImplementedError, "floating-point input"),
        ({"input": LOGITS[:, :0]}, RuntimeError, "at least one class"),
        ({"target": TARGET[:2]}, ValueError, r"target of shape \[3\], but got \[2\]"),
        ({"target": LOGITS.softmax(1)}, RuntimeError, "class indices, but got float32"),
        ({"target": TARGET + 3}, IndexError, r"in \[0, 4\] or equal to -100, but got 5"),
        ({"target": TARGET - 1}, IndexError, "but got -1"),
        ({"target": TARGET.to("meta")}, RuntimeError, "one device"),
        ({"weight": torch.ones(4)}, RuntimeError, "weight"),
        ({"weight": torch.ones(5, requires_grad=True)}, RuntimeError, "no derivative"),
        ({"reduction": "max"}, ValueError, "but got 'max'"),
        ({"label_smoothing": 1.5}, RuntimeError, "label_smoothing"),
        ({"softcap": 0.0}, ValueError, "positive softcap"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=f"cross_entropy: .*{message}"):
        cross_entropy(**{"input": LOGITS, "target": TARGET} | changes)


@pytest.mark.cuda
def test_a_bad_target_on_a_gpu_is_a_device_side_assertion_that_names_the_op():
    script = """
        import os, torch, singe_ops
        os.dup2(1, 2)  # The GPU prints its message to stderr.
        logits, target = torch.zeros(2, 5).cuda(), torch.tensor([1, 1 << 40]).cuda()
        try:
            singe_ops.cross_entropy(logits, target).item()
        except RuntimeError:
            print("raised", flush=True)
            os._exit(0)
    """
    output = run_python(script)
    assert "singe::cross_entropy: a target is out of range" in output
    assert "raised" in output
