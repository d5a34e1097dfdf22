"""A fused module is a module, and hooks are never silently skipped."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import singe_ops
from singe_ops import fuse


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("offset", torch.randn(4))
        self.activation = nn.SiLU()

    def forward(self, x):
        y = self.activation(x) * self.weight
        return y + self.offset if self.training else y


X = torch.linspace(-2, 2, 4)


def test_a_fused_module_keeps_its_state():
    plain = nn.Sequential(Gate())
    model = nn.Sequential(fuse(Gate()))
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert len(list(model.parameters())) == 1
    model.load_state_dict(plain.state_dict())
    for change in (nn.Module.train, nn.Module.eval, nn.Module.double):
        assert_close(change(model)(X), change(plain)(X))
    assert len(singe_ops.plan(model, X).launches) == 1
    assert_close(*(torch.autograd.grad(m(X).sum(), m[0].weight) for m in (model, plain)))


def test_the_original_stays_unfused_and_shares_its_state():
    gate = Gate()
    fused = fuse(fuse(gate))
    assert isinstance(fused, Gate)
    assert not singe_ops.plan(gate, X).launches
    gate.eval().weight = nn.Parameter(torch.ones(4))
    assert_close(fused(X), nn.functional.silu(X))


def with_fused_forward(gate):
    gate.forward = fuse(gate.forward)
    return gate


def with_fused_partial(gate):
    gate.forward = fuse(functools.partial(Gate.forward, gate))
    return gate


@pytest.mark.parametrize("make", [fuse, with_fused_forward, with_fused_partial])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_on_its_own_weights(make, duplicate):
    original = make(Gate())
    expected = original(X)
    copied = duplicate(original)
    nn.init.zeros_(copied.weight)
    assert_close(copied(X), copied.offset)
    assert_close(original(X), expected)
    if make is fuse or duplicate is copy.deepcopy:
        assert len(singe_ops.plan(copied, X).launches) == 1


def test_a_module_with_a_forward_of_its_own_is_refused():
    with pytest.raises(TypeError, match="has one of its own"):
        fuse(with_fused_forward(Gate()))


@pytest.mark.parametrize("make", [fuse, with_fused_forward])
def test_a_fused_modules_own_hooks_run(make):
    gate, seen = make(Gate()), []
    expected = gate(X)
    with gate.register_forward_hook(lambda module, args, y: seen.append(y) or -y):
        assert_close([gate(X), gate(X)], [-expected] * 2)
    assert_close([gate(X), *seen], [expected] * 3)


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
    ],
)
def test_a_hook_inside_a_fused_function_is_refused(register):
    gate, seen = Gate(), []
    fused = fuse(lambda x: gate(x) + 1)
    for _ in range(2):
        with (
            register(gate.activation, lambda *args: seen.append(args)),
            pytest.raises(NotImplementedError, match="has hooks"),
        ):
            fused(X)
        assert_close(fused(X), gate(X) + 1)
    assert not seen


def test_a_hook_on_a_module_that_is_only_read_is_no_obstacle():
    gate = Gate()
    gate.register_forward_hook(print)
    assert_close(fuse(lambda x: x * gate.weight)(X), X * gate.weight)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_module_compiles_and_exports(dtype):
    gate, x = Gate().to(dtype), X.to(dtype)
    fused = fuse(gate)
    results = torch.compile(fused, fullgraph=True, backend="aot_eager")(x), gate(x)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), gate.weight) for y in results))
    for strict in (False, True):
        assert_close(torch.export.export(fused, (x,), strict=strict).module()(x), gate(x))
