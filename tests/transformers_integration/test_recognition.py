"""A module is replaced for its code and attributes, whatever its class or package."""

import copy
import inspect
import sys
import types

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import singe_ops
from singe_ops._transformers import torch_norm
from tests.support.backends import on
from tests.support.processes import run_python
from tests.transformers_integration.models import (
    assert_close,
    assert_same_training_step,
    batch,
    build,
    config_of,
    singe_ops_of,
    with_random_constants,
)


@pytest.fixture
def vendored(tmp_path, monkeypatch):
    """Builds a Llama from an edited copy of its source, under other names, in another package."""

    def build_from(old="", new=""):
        source = inspect.getsource(modeling_llama)
        assert old in source
        source = (
            source.replace(old, new)
            .replace("Llama", "Alpaca")
            .replace("AlpacaConfig", "LlamaConfig")
        )
        source = source.replace("from ...", "from transformers.")
        source = source.replace("from .", "from transformers.models.llama.")
        path = tmp_path / "alpaca.py"
        path.write_text(source)
        module = types.ModuleType("alpaca")
        module.__file__ = str(path)
        monkeypatch.setitem(sys.modules, "alpaca", module)
        exec(compile(source, path, "exec"), vars(module))
        stock = with_random_constants(module.AlpacaForCausalLM(config_of())).eval()
        patched = copy.deepcopy(stock)
        return stock, patched, singe_ops.patch(patched)

    return build_from


def test_a_copy_of_a_family_gets_whole_support(vendored, check):
    stock, patched, report = vendored()
    assert report.left == {}
    assert_same_training_step(patched, stock, batch())
    check(patched, stock, batch())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("hidden_states = inputs_embeds", "hidden_states = 2 * inputs_embeds"),
        ("        loss = None\n", "        loss, logits = None, logits / 2\n"),
        ("torch.cat((-x2, x1), dim=-1)", "torch.cat((x2, -x1), dim=-1)"),
        ("    @dynamic_rope_update", "    # "),
        (
            "LlamaAttention(config=config, layer_idx=layer_idx)",
            "LlamaAttention(config, 1 - layer_idx)",
        ),
        (
            "def rotate_half",
            "import functools\ncreate_causal_mask = functools.partial(create_causal_mask, "
            "and_mask_function=lambda b, h, q, k: q - k < 3)\ndef rotate_half",
        ),
    ],
    ids=["body", "head", "rope", "rotary decorator", "cache index", "mask"],
)
def test_a_copy_with_one_change_keeps_its_own_loop(vendored, check, old, new):
    stock, patched, _ = vendored(old, new)
    assert_same_training_step(patched, stock, batch())
    check(patched, stock, batch(), takes_own_loop=False)


class Inheriting(modeling_llama.LlamaRMSNorm):
    pass


class WithSummary(Inheriting):
    summary = "mine"


class WithCall(Inheriting):
    def __call__(self, x):
        return super().__call__(x) * 2


def parametrized(size):
    return nn.utils.parametrize.register_parametrization(Inheriting(size), "weight", nn.Tanh())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Inheriting, None),
        (WithSummary, "the patch would hide its attribute summary"),
        (WithCall, "WithCall has a __call__ of its own"),
        (parametrized, "another library has changed its class"),
        (lambda size: Inheriting((9, size)), "its weight is not one vector along the last dim"),
        (lambda size: Inheriting(1), "its weight is not one vector along the last dim"),
    ],
)
def test_a_class_that_inherits_known_code(make, reason):
    stock, name = build(), "model.layers.0.post_attention_layernorm"
    stock.set_submodule(name, with_random_constants(make(32)))
    patched = copy.deepcopy(stock)
    assert singe_ops.patch(patched).left == ({name: reason} if reason else {})
    assert_same_training_step(patched, stock, batch())


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(torch_norm, "DEVICE_TYPES", ("cuda", "cpu"))
    monkeypatch.setattr(torch_norm, "MIN_ELEMENTS", 64)


@on("portable", "cuda")
@pytest.mark.parametrize(
    "norm",
    [
        nn.RMSNorm(24),
        nn.RMSNorm(24, eps=0.1, elementwise_affine=False),
        nn.LayerNorm(24),
        nn.LayerNorm(24, eps=0.1, bias=False),
        nn.LayerNorm(24, elementwise_affine=False),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_norms(any_size, device, norm, dtype):
    def results(model, x):
        y = model(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, *model.parameters()], upstream.to(y.dtype))

    patched = with_random_constants(copy.deepcopy(norm)).to(device, dtype)
    exact = copy.deepcopy(patched).double()
    x, upstream = (torch.randn(2, 2, 5, 24, device=device) + 1).to(dtype)
    assert list(singe_ops.patch(patched).replaced) == [""]
    tolerance = 4 * torch.finfo(dtype).eps if dtype.itemsize == 2 else 1e-5
    for actual, expected in zip(results(patched, x), results(exact, x.double()), strict=True):
        assert actual.dtype == dtype
        assert (actual - expected).norm() < tolerance * expected.norm()
    assert singe_ops_of(patched, x)
    assert not singe_ops_of(patched, x[0, :1])


@on("portable", "cuda")
@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_norms_under_autocast(any_size, device, kind, dtype):
    stock, x = kind(24, device=device), torch.randn(5, 24, device=device, dtype=dtype)
    patched = copy.deepcopy(stock)
    singe_ops.patch(patched)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(patched(x), stock(x))


def test_torch_norms_need_no_transformers():
    script = (
        "import sys; sys.modules['transformers'] = None\n"
        "import torch, singe_ops\n"
        "print(list(singe_ops.patch(torch.nn.Sequential(torch.nn.LayerNorm(4))).replaced))"
    )
    assert run_python(script).strip() == "['0']"


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_scripted_traced_and_compiled_parts_are_left():
    parts = torch.jit.script(nn.LayerNorm(4)), torch.fx.symbolic_trace(nn.Sequential(nn.Tanh()))
    model = nn.Sequential(*parts, torch.compile(nn.Tanh(), backend="eager"), nn.LayerNorm(4))
    x = torch.randn(2, 4)
    expected = model(x)
    assert list(singe_ops.patch(model).replaced) == ["3"]
    assert torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_patched_model_can_be_scripted():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.RMSNorm(4)), torch.randn(2, 4)
    expected = model(x)
    assert list(singe_ops.patch(model).replaced) == ["1", "2"]
    assert torch.equal(torch.jit.script(model)(x), expected)
    assert torch.equal(model(x), expected)
