"""Each patched module takes, refuses and describes its arguments as the stock one does."""

import inspect
import re
import warnings

import pytest
import torch

from tests.transformers_integration.models import (
    HEAD_DIM,
    assert_close,
    each_family,
    singe_ops_of,
    stock_and_patched,
)

each_module = pytest.mark.parametrize(
    "path", ["layers.0", "layers.0.self_attn", "layers.0.mlp", "norm", "rotary_emb"]
)


def modules_and_keywords(path):
    """The stock module, the patched one, and valid arguments by name."""
    stock, patched = (model.model.get_submodule(path) for model in stock_and_patched())
    x, tables = torch.randn(2, 3, 32), tuple(torch.randn(2, 2, 3, HEAD_DIM))
    values = {"position_ids": torch.arange(3)[None], "position_embeddings": tables}
    first, *others = inspect.signature(stock.forward).parameters
    return stock, patched, {first: x} | {name: values[name] for name in others if name in values}


@each_family
def test_signatures_are_stock(family):
    stock, patched = stock_and_patched(family)
    for expected, actual in zip(stock.modules(), patched.modules(), strict=True):
        assert inspect.signature(actual.forward) == inspect.signature(expected.forward)
        assert inspect.signature(type(actual).forward) == inspect.signature(type(expected).forward)


@each_module
def test_every_argument_by_name(path):
    stock, patched, keywords = modules_and_keywords(path)
    assert_close(patched(**keywords), stock(**keywords))
    assert singe_ops_of(patched, **keywords) or path == "rotary_emb"


@each_module
@pytest.mark.parametrize("mistake", ["missing", "twice", "surplus"])
def test_a_bad_call(path, mistake):
    stock, patched, keywords = modules_and_keywords(path)
    x = next(iter(keywords.values()))
    args, kwargs = {"missing": ((), {}), "twice": ((x,), keywords), "surplus": ([x] * 9, {})}[
        mistake
    ]
    with pytest.raises(TypeError) as expected:
        stock(*args, **kwargs)
    with pytest.raises(TypeError, match=re.escape(str(expected.value))):
        patched(*args, **kwargs)


def test_an_unknown_keyword():
    _, patched, keywords = modules_and_keywords("norm")
    with pytest.raises(TypeError, match=r"LlamaRMSNorm\.forward\(\) got an unexpected keyword"):
        patched(**keywords, scale=2)


def test_a_renamed_keyword_warns_as_in_stock():
    *modules, keywords = modules_and_keywords("layers.0")
    messages = []
    for module in modules:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module(**keywords, past_key_values=None)
        messages.append([str(each.message) for each in caught])
    assert messages[0] == messages[1]


def test_rotary_tables_are_read_as_in_stock():
    stock, patched, keywords = modules_and_keywords("layers.0.self_attn")
    keywords["position_embeddings"] = tuple(torch.randn(2, 2, 1, HEAD_DIM))
    assert_close(patched(**keywords), stock(**keywords))
    keywords["position_embeddings"] = tuple(torch.randn(2, 2, 3, HEAD_DIM - 2))
    for module in (stock, patched):
        with pytest.raises(RuntimeError, match="must match the size"):
            module(**keywords)


@each_module
def test_a_module_compiled_alone(path):
    torch.compiler.reset()
    stock, patched, keywords = modules_and_keywords(path)
    compiled = torch.compile(patched.forward, backend="eager", fullgraph=True)
    assert_close(compiled(**keywords), stock(**keywords))
