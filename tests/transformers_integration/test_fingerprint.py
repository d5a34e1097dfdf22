"""Which edits of a function count as changes, and that the harmless ones are followed."""

import inspect
import re
import textwrap

import pytest
import torch
from transformers.models.llama import modeling_llama

import singe_ops
from scripts import changed_code
from singe_ops._transformers.fingerprint import fingerprint, undecorated
from tests.transformers_integration.models import CACHE, LAYERS, assert_close, batch, build

ORIGINAL = """
def forward(self, x, mask=None, scale=1, **kwargs):
    y = self.inner(x * scale, mask=mask, **kwargs)
    return y + x
"""


@pytest.fixture
def define(tmp_path):
    def from_source(source, module_globals=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        defined = {}
        exec(compile(source, path, "exec"), module_globals or {}, defined)
        return defined["forward"]

    return from_source


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    y =", '    """A docstring."""\n    # A comment.\n    y ='),
        ("y =", "y: int ="),
        (r"\(self, x,", "(\n    self,\n    x: list[int],"),
        (r"\by\b", "result"),
        (r"\bscale\b", "factor"),
        (r"\bmask\b", "attention_mask"),
        (r"\*\*kwargs", "added=added, **kwargs"),
        ("def ", "import torch\n@torch.no_grad()\ndef "),
        ("def ", "from transformers.utils.deprecation import *\n@deprecate_kwarg('a', '9')\ndef "),
    ],
)
def test_edits_that_do_not_count(define, old, new):
    edited = re.sub(old, new, ORIGINAL).replace("1, added=added", "1, added=None")
    assert edited != ORIGINAL
    assert fingerprint(define(edited)) == fingerprint(define(ORIGINAL)) is not None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("y + x", "y - x"),
        ("y + x", "y + y"),
        ("inner", "outer"),
        ("scale=1", "scale=0"),
        ("mask=mask, ", ""),
        ("mask=mask", "bias=mask"),
        ("mask=None, scale=1", "scale=1, mask=None"),
        ("def ", "import functools\n@functools.cache\ndef "),
    ],
)
def test_edits_that_count(define, old, new):
    assert fingerprint(define(ORIGINAL.replace(old, new))) != fingerprint(define(ORIGINAL))


def test_code_without_source_is_left_and_reported(monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", eval("lambda self, x: x"))
    assert "cannot be read" in singe_ops.patch(build()).left["model.layers.0.mlp"]


def test_a_copy_of_the_code_with_helpers_of_its_own_is_left(define, monkeypatch):
    source = inspect.getsource(undecorated(modeling_llama.apply_rotary_pos_emb))
    source = source[source.index("def ") :] + "forward = apply_rotary_pos_emb"
    copied = define(source, {"rotate_half": torch.neg})
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", copied)
    model, inputs = build(), batch()
    expected = model(**inputs).logits
    assert "has replaced" in singe_ops.patch(model).left["model.layers.0.self_attn"]
    assert_close(model(**inputs).logits, expected)


def test_a_release_that_renames_and_adds_keywords(define, monkeypatch):
    def release(cls, edit):
        source = textwrap.dedent(inspect.getsource(undecorated(cls.forward)))
        source = edit(source[source.index("def ") :])
        monkeypatch.setattr(cls, "forward", define(source, vars(modeling_llama)))

    def renamed(source):
        return re.sub(rf"\b{CACHE}\b", "memory", source)

    def with_a_new_keyword(source):
        source = renamed(source).replace("**kwargs:", "novel=7, **kwargs:")
        return source.replace("**kwargs,", "novel=novel, **kwargs,")

    release(modeling_llama.LlamaAttention, renamed)
    release(modeling_llama.LlamaDecoderLayer, with_a_new_keyword)
    model = build()
    assert singe_ops.patch(model).left == {}

    seen = []
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda module, args, kwargs: seen.append(kwargs["novel"]), with_kwargs=True
        )
    cache = modeling_llama.DynamicCache(config=model.config)
    model(**batch(padded=False), use_cache=False, memory=cache)
    assert seen == [7] * LAYERS
    assert cache.get_seq_length() == 9


def test_the_list_of_changed_code(tmp_path, capsys):
    source = inspect.getsource(modeling_llama)
    edited = source.replace("torch.cat((-x2, x1)", "torch.cat((x2, x1)")
    edited = edited.replace("variance = ", "mean = ").replace("(variance +", "(mean +")
    edited = edited.replace("class LlamaMLP(", "class Gone(").replace("self.post_init()", "pass")
    for name, text in (("known", source), ("new", edited)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "llama.py").write_text(text)
    known, new = str(tmp_path / "known"), str(tmp_path / "new")
    assert changed_code.main([known, known]) == 0
    assert changed_code.main([known, new]) == 1
    printed = capsys.readouterr().out
    assert "mlp: removed, in llama.py: LlamaMLP.forward" in printed
    assert re.search(r"rotate half: \w{12}, in llama.py: rotate_half", printed)
    assert "+return torch.cat((x2, x1), dim=-1)" in printed
    assert "2 changes" in printed
