"""Whatever is replaced agrees with stock, in any model type. `make models` runs them all."""

import random

import pytest

from scripts import model_table, tiny_models
from singe_ops._transformers.norm import Norm

NAMED = (
    "gemma gemma2 gemma3 gemma3_text glm glm4 gpt_oss granite llama ministral mistral mixtral "
    "olmo2 olmo3 phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3"
)
OTHERS = sorted(set(tiny_models.MODEL_TYPES) - set(NAMED.split()))


@pytest.mark.parametrize("model_type", NAMED.split())
def test_a_named_family_has_whole_support(model_type, capsys):
    support = model_table.compare(model_type)
    assert {"norms", "rotary tables", "attention"} < set(support.parts)
    assert support.has_fast_generate
    assert support.has_fused_loss
    assert " has no " not in capsys.readouterr().err  # Every comparison ran.


def test_a_sample_of_the_other_types(capsys):
    assert model_table.main(random.Random(0).sample(OTHERS, 12)) == 0
    assert int(capsys.readouterr().out.partition(" are changed")[0].split()[-1]) >= 8


def test_a_wrong_replacement_is_noticed(monkeypatch, capsys):
    right = Norm.fused_forward
    monkeypatch.setattr(Norm, "fused_forward", lambda self, x: right(self, x) * 1.01)
    assert model_table.main(["llama"]) == 1
    assert "| DIFFERS | | | llama |" in capsys.readouterr().out
