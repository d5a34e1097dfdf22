"""A fused function follows what it reads from outside its arguments, or refuses it."""

import copy
import dataclasses
import enum
import functools
import gc
import random
import sys
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import singe_ops
from singe_ops import fuse
from tests.support.fusible import counting_traces

SCALE = 2.0


def scaled(x):
    return x * SCALE


@dataclasses.dataclass
class Settings:
    scale: object = 2.0

    @property
    def twice(self):
        return self.scale * 2

    def apply(self, x):
        return x * self.scale

    __call__ = apply


class Derived(Settings):
    def apply(self, x):
        return super().apply(x) + 1


class Factor(Settings):
    def __rmul__(self, other):
        return other * self.scale


def from_closure():
    scale = 2.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: x * scale, change


def from_global():
    return scaled, functools.partial(setattr, sys.modules[__name__], "SCALE")


def from_global_of_helper():
    return lambda x: scaled(x) + 1, from_global()[1]


def from_attribute(make, kind=Settings):
    settings = kind()
    settings.scale = 2.0
    return make(settings), functools.partial(setattr, settings, "scale")


def from_item(make):
    groups = [{"lr": 2.0}]
    return make(groups), functools.partial(groups[0].__setitem__, "lr")


def from_module_attribute():
    config = types.ModuleType("config")
    config.scale = 2.0
    return lambda x: x * config.scale, functools.partial(setattr, config, "scale")


def from_missing_attribute():
    config = types.SimpleNamespace()
    return lambda x: x * getattr(config, "scale", 2.0), functools.partial(setattr, config, "scale")


def from_growing_list():
    factors = [2.0]
    return lambda x: x * factors[-1] + len(factors), factors.append


@pytest.mark.parametrize(
    "make",
    [
        from_closure,
        from_global,
        from_global_of_helper,
        from_module_attribute,
        from_missing_attribute,
        from_growing_list,
        lambda: from_attribute(lambda settings: lambda x: x * settings.scale),
        lambda: from_attribute(lambda settings: lambda x: x * settings.twice),
        lambda: from_attribute(lambda settings: settings.apply),
        lambda: from_attribute(lambda settings: settings),
        lambda: from_attribute(lambda settings: lambda x, default=settings: default.apply(x)),
        lambda: from_attribute(lambda settings: functools.partial(Settings.apply, settings)),
        lambda: from_attribute(
            lambda settings: functools.partial(lambda f, x: f(x), fuse(settings))
        ),
        lambda: from_attribute(lambda settings: settings.apply, Derived),
        lambda: from_attribute(lambda factor: lambda x: x * (2 * factor), Factor),
        lambda: from_attribute(lambda tensor: lambda x: x * tensor.scale, lambda: torch.ones(1)),
        lambda: from_attribute(lambda f: lambda x: x * f.scale, lambda: lambda: None),
        lambda: from_item(lambda groups: lambda x: x * groups[0]["lr"]),
        lambda: from_item(lambda groups: lambda x: x * sum(group.get("lr") for group in groups)),
    ],
)
def test_a_captured_value_that_changes(make, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
    function, change = make()
    fused, x = fuse(function), torch.arange(1, 4)
    assert_close(fused(x), function(x))
    for value in [3.0, 3, torch.tensor(4.0), torch.tensor(5.0), torch.rand(2, 3).double(), 2.0]:
        change(value)
        assert_close(fused(x), function(x))


@pytest.mark.parametrize(
    "read",
    [
        lambda config, name: getattr(config, name),
        lambda config, name: getattr(config, f"w{len(name)}"),
        lambda config, name: getattr(config, "w" + name[1]),
        lambda config, name: getattr(config, name, "default"),
        lambda config, name: sum(vars(config).values()),
    ],
)
def test_an_attribute_whose_name_is_computed(read):
    config = types.SimpleNamespace(w2=2.0)
    fused = fuse(lambda x, name: x * read(config, name))
    for config.w2 in (2.0, 3.0):
        assert fused(torch.ones(1), "w2").item() == config.w2


def test_an_attribute_that_is_not_read_makes_no_new_trace():
    config = types.SimpleNamespace(step=0, activation="relu")

    @fuse
    def function(x):
        return getattr(torch, config.activation)(x) * getattr(config, "scale", 2)

    with counting_traces() as traces:
        for config.step in range(3):
            assert function(torch.ones(1)).item() == 2
    assert traces.call_count == 1


def test_a_schedulers_learning_rate():
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    fused = fuse(lambda x: x * scheduler.get_last_lr()[0])
    for expected in (1, 0.5, 0.25):
        assert fused(torch.ones(1)).item() == expected
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("package", "statement"),
    [
        ("imports_a", "from . import config"),
        ("imports_b", "from imports_b import config"),
        ("imports_c", "import imports_c.config as config"),
    ],
)
def test_a_module_that_the_function_imports(package, statement, tmp_path, monkeypatch):
    (tmp_path / package).mkdir()
    (tmp_path / package / "config.py").write_text("SCALE = 2.0")
    source = f"def scaled(x):\n    {statement}\n    return x * config.SCALE"
    (tmp_path / package / "__init__.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    fused = fuse(__import__(package).scaled)
    assert fused(torch.ones(1)).item() == 2
    sys.modules[f"{package}.config"].SCALE = 3.0
    assert fused(torch.ones(1)).item() == 3


def test_numpy_has_functions_named_as_a_tensors_methods():
    assert_close(fuse(lambda x: (x * np.pi).sum())(torch.ones(2)), torch.tensor(2 * np.pi))


def test_a_captured_function_that_changes():
    activation = torch.tanh
    fused, x = fuse(lambda x: activation(x)), torch.randn(4)
    assert_close(fused(x), x.tanh())
    activation = torch.nn.GELU()
    assert_close(fused(x), activation(x))
    activation.approximate = "tanh"
    assert_close(fused(x), activation(x))


def test_a_captured_number_that_keeps_changing_needs_no_new_kernel():
    function, change = from_closure()
    fused, programs = fuse(function), set()
    for step in range(50):
        change(step / 7)
        programs.add(singe_ops.plan(fused, torch.ones(3)).launches[0].program)
    assert len(programs) == 2


@pytest.mark.parametrize("count", [17, 256])
def test_many_captured_numbers_that_keep_changing_need_no_new_kernel(count):
    factors, x = [], torch.ones(3, dtype=torch.float64)
    fused, programs = fuse(lambda x: sum(x * factor for factor in factors)), set()
    for step in range(4):
        factors[:] = [random.random() + step for _ in range(count)]
        assert_close(fused(x), x * sum(factors))
        programs.add(singe_ops.plan(fused, x).launches[0].program)
    assert len(programs) == 2


def test_more_changing_numbers_than_a_kernel_takes_are_refused():
    factors = []
    fused = fuse(lambda x: sum(x * factor for factor in factors))

    def keep_changing():
        for step in range(40):
            factors[:] = [random.random() + step for _ in range(257)]
            fused(torch.ones(1))

    with pytest.raises(NotImplementedError, match="at most 256 captured numbers"):
        keep_changing()


def test_a_captured_tensor_is_read_and_updated_in_place(device):
    weight, total = torch.ones(5, device=device), torch.zeros(5, device=device)
    fused, x = fuse(lambda x: total.add_(x * weight)), torch.randn(5, device=device)
    assert fused(x) is total
    weight.fill_(3)
    fused(x)
    assert_close(total, 4 * x)


def test_two_captured_names_for_one_tensor_may_part():
    first = second = torch.ones(3)
    fused = fuse(lambda x: x * first + second)
    assert fused(torch.ones(3)).tolist() == [2] * 3
    second = torch.zeros(3)
    assert fused(torch.ones(3)).tolist() == [1] * 3


class Gate(torch.nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4))
        self.activation = torch.nn.Sequential(torch.nn.SiLU())
        self.offset = offset

    @fuse
    def forward(self, x):
        return self.activation(x) * (self.weight + self.offset)


def test_a_method_reads_the_module_that_it_is_called_on():
    x = torch.randn(3, 4)
    for gate in [Gate(1.0), Gate(1.0), Gate(2.0), copy.deepcopy(Gate(1.0)).double()]:
        result = gate(x)
        assert_close(result, torch.nn.functional.silu(x) * (gate.weight + gate.offset))
        result.sum().backward()
        assert_close(gate.weight.grad.float(), torch.nn.functional.silu(x).sum(0))


@pytest.mark.parametrize("kind", [enum.Enum, enum.IntEnum])
def test_enums_and_functions_as_arguments(kind):
    sign = kind("Sign", "PLUS MINUS")
    fused, x = fuse(lambda x, f, s: f(x) if s is sign.PLUS else -f(x)), torch.randn(3)
    assert_close(fused(x, torch.exp, sign.PLUS), x.exp())
    assert_close(fused(x, torch.exp, sign.MINUS), -x.exp())
    assert_close(fused(x, torch.sin, sign.MINUS), -x.sin())


def test_a_trace_keeps_no_argument_alive():
    gate, x = Gate(5.0), torch.randn(4)
    gate(x)
    references = [weakref.ref(value) for value in (gate, gate.weight, x)]
    del gate, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_numpys_functions_of_constants():
    x = torch.ones(2)
    assert_close(fuse(lambda x: x * np.sqrt(2 / np.pi))(x), x * np.sqrt(2 / np.pi))


ARRAY = np.ones(3)
STEPS = iter(range(9))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * random.random(),
        lambda x: x * random.uniform(0, 1),
        lambda x: x * np.random.rand(),
        lambda x: x * time.time(),
        lambda x: x * ARRAY[0],
        lambda x: x * next(STEPS),
    ],
)
def test_hidden_state_is_refused(function):
    with pytest.raises(NotImplementedError, match="cannot tell when"):
        fuse(function)(torch.ones(3))
