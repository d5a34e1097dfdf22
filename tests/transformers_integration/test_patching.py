"""What `patch` changes, what it leaves alone, and what it says."""

import copy
import gc
import io
import pkgutil

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import singe_ops
from tests.support.processes import run_python
from tests.transformers_integration.models import (
    assert_close,
    assert_same_generation,
    assert_same_training_step,
    batch,
    build,
    config_of,
    doubled,
    each_family,
    singe_ops_of,
    stock_and_patched,
)


def report_of_a_faithful_patch(stock):
    patched = copy.deepcopy(stock)
    report = singe_ops.patch(patched)
    assert_same_training_step(patched, stock, batch())
    return report


def test_importing_singe_does_not_import_transformers():
    script = "import sys, singe_ops; print('transformers' in sys.modules)"
    assert run_python(script).strip() == "False"


def test_the_report():
    report = singe_ops.patch(build(hidden_act="relu"))
    assert isinstance(report, singe_ops.PatchReport)
    assert str(report).splitlines() == [
        "Replaced:",
        "  2 x LlamaDecoderLayer: residual adds, fused into a norm that follows",
        "  2 x LlamaAttention: rope, and attention on grouped heads",
        "  5 x LlamaRMSNorm: rms_norm",
        "  1 x LlamaRotaryEmbedding: rotary tables in fewer calls",
        "Left:",
        "  2 x LlamaMLP: no kernel matches its activation, ReLU",
        "Generate: transformers' own loop, because the model is on cpu, not on CUDA",
        "Loss: cross_entropy",
    ]


def test_only_that_instance_changes():
    config = config_of()
    model, before = (transformers.LlamaForCausalLM(config) for _ in range(2))
    settings = copy.deepcopy(vars(config))
    singe_ops.patch(model)
    assert vars(config) == settings
    assert singe_ops_of(model, **batch())
    assert singe_ops_of(before, **batch()) == {}
    assert singe_ops_of(transformers.LlamaForCausalLM(config), **batch()) == {}


@each_family
def test_patching_twice_and_unpatching(family):
    model, inputs = build(family), batch()
    expected = model(**inputs).logits
    structure = [(type(module), set(vars(module))) for module in model.modules()]
    assert singe_ops.patch(model) == singe_ops.patch(model)
    for _ in range(2):
        singe_ops.unpatch(model)
        assert [(type(module), set(vars(module))) for module in model.modules()] == structure
        assert torch.equal(model(**inputs).logits, expected)


def test_unpatch_refuses_to_discard_a_later_change_of_class():
    _, patched = stock_and_patched()
    singe_ops.patch(patched, keep_logits=False)
    torch.nn.utils.parametrize.register_parametrization(
        patched.model.norm, "weight", torch.nn.Tanh()
    )
    with pytest.raises(RuntimeError, match=r"model\.norm became a Parametrized"):
        singe_ops.unpatch(patched)
    tokens = batch()["input_ids"]
    assert patched.train()(tokens, labels=tokens).logits is None  # Nothing has been undone.


def test_state_and_saved_files_are_stock(tmp_path):
    stock, patched = stock_and_patched("gemma3")
    assert repr(patched) == repr(stock)
    torch.testing.assert_close(patched.state_dict(), stock.state_dict(), rtol=0, atol=0)
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    for path in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / path.name).read_bytes() == path.read_bytes()


def pickled(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_independent(duplicate, steps):
    stock, patched = stock_and_patched()
    copied, inputs = duplicate(patched), batch()
    counts = singe_ops_of(patched, **inputs)
    singe_ops.unpatch(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert singe_ops_of(copied, **inputs) == counts
    assert_same_generation(copied, stock, inputs)
    assert steps


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_shallow_copy_outlives_its_original(duplicate):
    stock, patched = stock_and_patched()
    shallow, inputs = copy.copy(patched), batch()
    del patched
    gc.collect()
    inputs["labels"] = inputs["input_ids"]
    torch.testing.assert_close(duplicate(shallow)(**inputs).loss, stock(**inputs).loss)


@each_family
def test_pickles_name_what_earlier_releases_named(family):
    """Each module was saved as this call, followed by its state."""
    stock = build(family)
    prefix = "Gemma" if family == "gemma3" else ""
    attention = prefix or ("" if family == "llama" else family.title())
    mixins = {
        "Attention": f"attention:{attention}Attention",
        "DecoderLayer": f"decoder_layer:{prefix}DecoderLayer",
        "MLP": "mlp:GatedMLP",
        "RMSNorm": f"norm:{prefix}Norm",
        "RotaryEmbedding": f"rotary:{prefix}RotaryEmbedding",
    }
    new_instance = pkgutil.resolve_name("singe_ops._transformers.replacement:_new_instance")
    classes = {type(module).__name__: type(module) for module in stock.modules()}
    for part, name in mixins.items():
        mixin = pkgutil.resolve_name(f"singe_ops._transformers.{name}")
        assert isinstance(new_instance(mixin, classes[family.title() + part]), mixin)


def test_a_copy_made_under_other_code_runs_that_code(monkeypatch):
    stock, patched = stock_and_patched()
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", doubled(modeling_llama.LlamaMLP.forward)
    )
    assert_same_training_step(pickled(patched), stock, batch())


def test_unknown_code_is_left_and_reported():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=50)
    report = singe_ops.patch(transformers.GPT2Model(config))
    assert list(report.replaced) == ["h.0.ln_1", "h.0.ln_2", "ln_f"]
    assert list(report.left) == ["h.0.attn", "h.0.mlp"]
    assert "GPT2Attention.forward is not code that the patch knows" in report.left["h.0.attn"]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (torch.nn.Linear(2, 2), "it has no norm"),
        (torch.nn.Sequential(torch.nn.GroupNorm(1, 2)), "GroupNorm.forward is not code"),
    ],
    ids=["nothing to replace", "nothing known"],
)
def test_a_model_in_which_nothing_is_replaced_gets_a_warning(model, reason):
    with pytest.warns(UserWarning, match=f"nothing was replaced in .*, because {reason}") as caught:
        assert str(singe_ops.patch(model)).startswith("Replaced: nothing")
    assert caught[0].filename == __file__


def test_a_subclass_is_left_and_reported():
    class Louder(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) * 2

    stock = build()
    stock.model.layers[0].post_attention_layernorm = Louder(32)
    report = report_of_a_faithful_patch(stock)
    assert list(report.left) == ["model.layers.0.post_attention_layernorm"]


def test_a_forward_set_on_the_instance_is_left_and_reported():
    model, inputs = build(), batch()
    norm = model.model.layers[0].post_attention_layernorm
    norm.forward = doubled(norm.forward)
    expected = model(**inputs).logits
    assert list(singe_ops.patch(model).left) == ["model.layers.0.post_attention_layernorm"]
    assert_close(model(**inputs).logits, expected)


def test_patch_wants_a_module():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, but got .*str"):
        singe_ops.patch("meta-llama/Llama-3.2-1B")
