"""Code that was not written with `fuse` in mind: transformers' and `torch.nn`'s."""

import copy
import functools
import inspect
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from singe_ops import fuse
from tests.support.compare import about
from tests.support.outcomes import assert_like_unfused, outcome

transformers = pytest.importorskip("transformers")

_DEFINITION = re.compile(r"^(?:class|def) (\w+)\(.*\n(?:[ )].*\n|\n)*", re.MULTILINE)
_NORM = re.compile(r"\w*(RMS|Rms|Layer|L2)Norm\w*")
_ROTARY = re.compile(r"apply_\w*rot\w*")


@functools.cache
def model_files():
    """The norms and functions of each model, as text, since importing them all takes minutes."""
    paths = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [
        {found[1]: found[0] for found in _DEFINITION.finditer(path.read_text("utf-8"))}
        for path in paths
    ]


def distinct(pattern):
    """One definition of each kind, among those whose names match."""
    seen = set()
    for definitions in model_files():
        for name in filter(pattern.fullmatch, definitions):
            helpers = [text for key, text in definitions.items() if re.match("_?rotate_", key)]
            source = "".join([*helpers * (pattern is _ROTARY), definitions[name]])
            essence = re.sub(rf'(?s)""".*?"""|#[^\n]*|{name}|\s', "", source)
            if essence not in seen:
                seen.add(essence)
                namespace = {"torch": torch, "nn": nn, "F": nn.functional, "math": math}
                try:
                    exec(f"from __future__ import annotations\n{source}", namespace)
                except NameError:  # it derives from another class of its file
                    continue
                yield name, namespace[name]


def first_that_works(function, candidates):
    for args in candidates:
        try:
            function(*args)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, NameError):
            continue
        return args
    return None


def assert_module_like_unfused(module, *args, **tolerances):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    fused = fuse(copy.deepcopy(module))
    args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    for training in (True, True, False):
        actual, expected = (outcome(one.train(training), *args) for one in (fused, module))
        assert_close(actual, expected, **tolerances)


def test_the_norms_of_transformers():
    x, image, count = torch.randn(2, 5, 16), torch.randn(2, 16, 3, 4), 0
    for name, kind in distinct(_NORM):
        if not (sizes := first_that_works(kind, [(16,), (16, 4), (16, 1e-6)])):
            continue
        norm = kind(*sizes)
        has_matmul = any(isinstance(part, nn.Linear | nn.Conv1d) for part in norm.modules())
        if not has_matmul and (args := first_that_works(norm, [(x, x.cos()), (x,), (image,)])):
            count += 1
            with about(name):
                assert_module_like_unfused(norm, *args, rtol=1e-4, atol=1e-4)
    assert count > 25


def test_the_rotary_functions_of_transformers():
    heads, count = torch.randn(2, 3, 5, 8), 0
    shapes = [(2, 5, 8), (2, 5, 4), (5, 8), (5, 4), (2, 3, 8), (2, 3, 4), (3, 8)]
    for name, function in distinct(_ROTARY):
        parameters = inspect.signature(function).parameters.values()
        names = [one.name for one in parameters if one.default is one.empty]
        candidates = (
            [torch.randn(shape if re.search("cos|sin", key) else heads.shape) for key in names]
            for shape in shapes
        )
        is_real = not {"view_as_complex", "polar", "matmul"} & set(function.__code__.co_names)
        if is_real and (args := first_that_works(function, candidates)):
            count += 1
            with about(name):
                assert_like_unfused(function, *args)
    assert count > 20


def test_the_activations_of_transformers():
    from transformers.activations import ACT2FN

    for name in ACT2FN:
        with about(name):
            module = ACT2FN[name].float()
            assert_module_like_unfused(module, 3 * torch.randn(4, 16), rtol=1e-4, atol=1e-4)


ARGUMENTS = {
    "Threshold": (0.1, 20),
    **dict.fromkeys(["Softmax", "Softmin", "LogSoftmax", "GLU"], (1,)),
}
ACTIVATIONS = sorted(set(nn.modules.activation.__all__) - {"MultiheadAttention", "RReLU"})


ON_REAL_DEVICES = pytest.mark.parametrize(
    "backend", ["portable", pytest.param("cuda", marks=pytest.mark.cuda)]
)


@ON_REAL_DEVICES
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_torchs_activations(name, device):
    module = getattr(nn, name)(*ARGUMENTS.get(name, ())).to(device)
    x = 4 * torch.randn(3, 4, 16, device=device)
    assert_module_like_unfused(module, x, rtol=1e-4, atol=1e-4)


@ON_REAL_DEVICES
@pytest.mark.parametrize(
    "module",
    [
        nn.LayerNorm((5, 8)),
        nn.RMSNorm(8),
        nn.GroupNorm(2, 6),
        nn.BatchNorm2d(6),
        nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
        nn.LocalResponseNorm(3, alpha=0.5),
        nn.Sequential(nn.ZeroPad2d((1, 0, -1, 2)), nn.Flatten(), nn.Unflatten(1, (2, -1))),
    ],
    ids=lambda module: type(module).__name__,
)
def test_torchs_norms(module, device):
    x = torch.randn(3, 6, 5, 8, device=device, dtype=torch.float64)
    assert_module_like_unfused(copy.deepcopy(module).to(x), x)


LOSSES = {
    "L1 MSE SmoothL1 Huber BCE BCEWithLogits KLDiv PoissonNLL CrossEntropy": "rows rows",
    "SoftMargin MultiLabelSoftMargin HingeEmbedding": "rows signs",
    "NLL CrossEntropy MultiMargin": "rows classes",
    "GaussianNLL TripletMargin TripletMarginWithDistance": "rows rows rows",
    "MarginRanking": "rows rows signs",
    "CosineEmbedding": "rows rows sign",
}


@ON_REAL_DEVICES
@pytest.mark.parametrize(
    ("name", "operands"), [(name, LOSSES[names]) for names in LOSSES for name in names.split()]
)
def test_torchs_losses(name, operands, device):
    make = {
        "rows": lambda: torch.rand(6, 8, dtype=torch.float64),
        "signs": lambda: torch.randint(2, (6, 8)) * 2 - 1,
        "sign": lambda: torch.randint(2, (6,)) * 2 - 1,
        "classes": lambda: torch.randint(8, (6,)),
    }
    args = [make[kind]().to(device) for kind in operands.split()]
    assert_module_like_unfused(getattr(nn, f"{name}Loss")(reduction="sum"), *args)
