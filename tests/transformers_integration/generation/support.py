"""Compares all that a call of `generate` leaves behind."""

import torch

from singe_ops._transformers.generation import pool
from tests.support.backends import on
from tests.transformers_integration.models import CACHE, assert_close

on_devices = on("portable", "cuda")

DETAILS = {"return_dict_in_generate": True, "output_logits": True}


class LowRank(torch.nn.Module):
    """An adapter that is switched and scaled through plain attributes, as peft's are."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, 2, device=base.weight.device)
        self.up = torch.nn.Linear(2, base.out_features, device=base.weight.device)
        self.active, self.scaling = ["first"], {"first": 1.0, "second": -1.0}

    def forward(self, x):
        assert x.dim() == 3
        return self.base(x) + self.up(self.down(x)) * sum(self.scaling[a] for a in self.active)


def wrap(model, name, wrapper):
    torch.manual_seed(1)
    model.set_submodule(name, wrapper(model.get_submodule(name)))


def outcome(model, inputs, **options):
    """The result, and the next random numbers."""
    torch.manual_seed(2)
    result = model.generate(**inputs, **{"max_new_tokens": 8} | options)
    return result, torch.rand(4, device=model.device)


def assert_same_outcome(patched, stock, inputs, details=DETAILS, **options):
    (actual, draw), (expected, stock_draw) = (
        outcome(model, inputs, **details, **options) for model in (patched, stock)
    )
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert list(actual) == list(expected)
        assert torch.equal(actual.sequences, expected.sequences)
        assert_close((actual.logits, actual.scores), (expected.logits, expected.scores))
        if CACHE in expected:
            assert_same_cache(actual[CACHE], expected[CACHE])
    assert torch.equal(draw, stock_draw)
    return actual


def assert_same_cache(actual, expected):
    assert type(actual) is type(expected)
    for layer, stock_layer in zip(actual.layers, expected.layers, strict=True):
        assert type(layer) is type(stock_layer)
        assert layer.get_seq_length() == stock_layer.get_seq_length()
        assert_close((layer.keys, layer.values), (stock_layer.keys, stock_layer.values))


def kept_decoders(model):
    return list(pool._kept[model][1].values()) if model in pool._kept else []
