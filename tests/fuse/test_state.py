"""A fused function sees Python's and torch's state as the unfused one does, or is refused."""

import collections
import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import is_grad_enabled, nn
from torch.testing import assert_close

from singe_ops import fuse

SCALE = 2.0
SETTING = "get_num_threads"
X = torch.ones(4)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Stateful(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("ema", torch.zeros(4))
        self.count, self.log, self.table, self.names = 0, [1], {"a": 1}, {"a"}
        self.slotted, self.defaults = Slotted(), collections.defaultdict(int)

    def state(self):
        own = {key: value for key, value in vars(self).items() if key[0] != "_"}
        return copy.deepcopy(own), id(self.ema), list(self._buffers), Stateful.calls, SCALE


@pytest.mark.parametrize("ending", ["x + 1", "x @ x"], ids=["returns", "fails"])
@pytest.mark.parametrize(
    "statement",
    [
        "self.count += 1",
        "self.ema = 0.5 * self.ema + 0.5 * x",
        "self.last = x",
        "del self.count",
        "setattr(self, 'last' + str(self.count), x)",
        "self.register_buffer('more', x)",
        "self.eval()",
        "self.log.append(x)",
        "self.log.clear()",
        "self.log += [2]",
        "self.table['b'] = x",
        "self.table.pop('a')",
        "self.names.add('b')",
        "self.defaults['missing']",
        "self.slotted.count += 1",
        "Stateful.calls += 1",
        "type(self).calls += 1",
        "global SCALE; SCALE = x",
        "x.seen = True",
        "torch.set_grad_enabled(False)",
    ],
)
def test_a_side_effect_is_refused_and_undone(statement, ending):
    defined, module = {}, Stateful()
    exec(f"def function(self, x):\n    {statement}\n    return {ending}", globals(), defined)
    before = module.state()
    with pytest.raises(NotImplementedError, match=r"changes|cannot set|matmul"):
        fuse(defined["function"])(module, X)
    assert module.state() == before
    assert torch.is_grad_enabled()


def test_a_closures_variable_is_put_back():
    count = 0

    def function(x):
        nonlocal count
        count += 1
        return x + 1

    with pytest.raises(NotImplementedError, match="changes `count`"):
        fuse(function)(X)
    assert count == 0


def test_a_change_to_an_argument_is_refused():
    log = []
    with pytest.raises(NotImplementedError, match="or change one"):
        fuse(lambda x, log: log.append("called") or x + 1)(X, log)
    assert not log


def test_an_augmented_assignment_to_a_captured_tensor_is_an_update():
    module = Stateful()
    ema = module.ema

    @fuse
    def accumulate(x):
        module.ema += x

    for _ in range(3):
        accumulate(X)
    assert module.ema is ema
    assert ema.tolist() == [3] * 4


def test_the_functions_own_objects_may_change():
    def function(x):
        terms = []
        for power in range(3):
            terms.append(x**power)
        totals = {"sum": sum(terms)}
        totals["sum"] += 1
        return totals

    assert_close(fuse(function)(X), function(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * globals()["SCALE"],
        lambda x, n: x * eval("SCALE"),
        lambda x, n: x * (type(n) is float),
        lambda x, n: x * (type(x) is torch.Tensor),
        lambda x, n: x * torch.get_num_threads(),
        lambda x, n: x * torch.backends.cudnn.enabled,
        lambda x, n: x * getattr(torch, SETTING)(),
        lambda x, n: x * {}.get(x, 2),
        lambda x, n: x * (id(x) == id(X)),
        lambda x, n: x * (x is X),
    ],
)
def test_what_cannot_be_checked_is_refused(function):
    with pytest.raises(NotImplementedError, match=r"cannot (tell when|look|fuse `is`)"):
        fuse(function)(X, 2.0)


def test_a_name_that_is_an_argument():
    class Options:
        scale = 2

    fused = fuse(lambda x, function, name: getattr(torch, function)(x) * getattr(Options, name))
    for Options.scale in (2, 3):
        assert_close(fused(X, "sin", "scale"), X.sin() * Options.scale)


def test_replaced_defaults_and_code():
    def helper(x, shift=1):
        return x + shift

    def function(x, scale=2, *, power=1):
        return helper(x * scale) ** power

    fused = fuse(function)
    for change in [
        lambda: None,
        lambda: setattr(function, "__defaults__", (3,)),
        lambda: function.__kwdefaults__.update(power=2),
        lambda: setattr(helper, "__defaults__", (5,)),
        lambda: setattr(helper, "__code__", (lambda x, shift: x - shift).__code__),
    ]:
        change()
        assert_close([fused(X), fused(X)], [function(X)] * 2)


def test_what_a_patch_of_torch_captures(monkeypatch):
    scales = [2]
    monkeypatch.setattr(torch, "relu", lambda x: x * scales[0])
    fused = fuse(lambda x: torch.relu(x))
    for scales[0] in (2, 3):
        assert_close(fused(X), X * scales[0])


def test_type_may_word_an_error():
    def function(x, n):
        if not isinstance(n, float):
            raise TypeError(f"got {type(n).__name__}")
        return x * n

    assert_close(fuse(function)(X, 2.0), X * 2)


def importing_torch(x):
    import torch

    return x * 2 if torch.is_grad_enabled() else x * 3


def with_gradients(x):
    with torch.enable_grad():
        return x * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if torch.is_grad_enabled() else x * 3,
        lambda x: x * 2 if is_grad_enabled() else x * 3,
        lambda x: x * 2 if torch.is_inference_mode_enabled() else x * 3,
        lambda x: x * 2 if (alias := torch) and alias.is_grad_enabled() else x * 3,
        with_gradients,
        importing_torch,
        torch.no_grad()(lambda x: x * 2),
        torch.inference_mode()(lambda x: x * 2),
    ],
)
def test_grad_mode_and_inference_mode(function):
    x = torch.ones(4, requires_grad=True)
    modes = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
    for first in modes:
        fused = fuse(function)
        for mode in (first, *modes):
            with mode():
                actual, expected = fused(x), function(x)
            assert_close(actual, expected)
            assert actual.requires_grad == expected.requires_grad


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * 2 if a is b else a + 3 * b,
        lambda a, b: a * 2 if isinstance(b, nn.Parameter) else a + 3 * b,
        lambda a, b: a * 2 if b.__class__ is torch.Tensor else a + 3 * b,
    ],
)
def test_a_tensors_identity_and_type(function):
    fused = fuse(function)
    for other in [X, X.clone(), X[:], nn.Parameter(X), X]:
        assert_close(fused(X, other), function(X, other))


class Doubling(dict):
    def __getitem__(self, key):
        return 2 * self.get(key)


@pytest.mark.parametrize("kind", [collections.OrderedDict, collections.Counter, Doubling])
def test_a_dict_keeps_its_kind(kind):
    def function(x, options):
        return collections.OrderedDict(y=x * options["scale"] + isinstance(options, kind))

    fused = fuse(function)
    for scale in (2, 3):
        result = fused(X, kind(scale=scale))
        assert type(result) is collections.OrderedDict
        assert_close(result, function(X, kind(scale=scale)))


def test_another_kind_of_dict_is_no_result():
    with pytest.raises(NotImplementedError, match="but got a Doubling"):
        fuse(lambda x: Doubling(y=x + 1))(X)
