"""Compares patched with stock for every causal model type, and prints the manual's table.

The exit status is 1 if a patched model differs.
"""

import argparse
import contextlib
import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor

import singe_ops
from scripts import tiny_models
from singe_ops._transformers import torch_norm
from singe_ops._transformers.attention import Attention
from singe_ops._transformers.experts import Experts
from singe_ops._transformers.generation import obstacles
from singe_ops._transformers.mlp import GatedMLP
from singe_ops._transformers.norm import Norm
from singe_ops._transformers.rotary import Rotary

_PARTS = {
    "norms": (Norm, torch_norm.TorchNorm),
    "MLP": GatedMLP,
    "experts": Experts,
    "rotary tables": Rotary,
    "attention": Attention,
}
# Of a tensor's norm, in float32.
_TOLERANCE = 1e-3


class Support(NamedTuple):
    parts: tuple[str, ...]
    has_fast_generate: bool
    has_fused_loss: bool


def compare(model_type: str) -> Support:
    """Raises `AssertionError` if the patched model differs from the stock one."""
    stock = tiny_models.build(model_type)
    patched = copy.deepcopy(stock)
    with _every_path_on_the_cpu():
        report = singe_ops.patch(patched)
        modules = list(patched.modules())
        parts = tuple(
            name
            for name, kind in _PARTS.items()
            if any(isinstance(m, kind) for m in modules)  # type: ignore[arg-type]
        )
        for results_of in (_logits, _loss_and_gradients, _generation):
            _assert_same(results_of, patched, stock)
        loss = singe_ops.patch(patched, keep_logits=False).loss.get("", "")
        has_fused_loss = loss.startswith("linear_cross_entropy")
        if has_fused_loss:
            patched.training = stock.training = True  # for the head alone, without dropout
            _assert_same(_loss_and_gradients, patched, stock)
            tokens = _batch()["input_ids"]
            assert patched(tokens, labels=tokens, use_cache=False).logits is None, "it has logits"
            patched.training = stock.training = False
        if "attention" in parts and stock.config._attn_implementation != "eager":
            for model in (patched, stock):
                model.set_attn_implementation("eager")
            for results_of in (_loss_and_gradients, _generation):
                _assert_same(results_of, patched, stock)
    return Support(parts, "because" not in report.generate.get("", "because"), has_fused_loss)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.model_table", description=__doc__)
    parser.add_argument("types", nargs="*", default=tiny_models.MODEL_TYPES, help="(default: all)")
    types = parser.parse_args(argv).types
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    torch.set_num_threads(1)

    rows: dict[Support, list[str]] = defaultdict(list)
    unbuilt, different = [], []
    for model_type in types:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # Some models print warnings.
                rows[compare(model_type)].append(model_type)
        except tiny_models.DoesNotBuildError as error:
            unbuilt.append(model_type)
            print(f"{model_type} does not build: {str(error)[:160]!r}", file=sys.stderr)
        except Exception as error:
            different.append(model_type)
            print(f"{model_type} DIFFERS: {error!r}", file=sys.stderr)

    changed = sum(len(names) for support, names in rows.items() if support.parts)
    print(
        f"Of the {len(types)} causal model types in transformers {transformers.__version__}, "
        f"{changed} are changed and agree with stock.\n"
    )
    print(
        "| what is replaced | fast `generate` | fused loss | model types |\n" + "| --- " * 4 + "|"
    )
    for support in sorted(rows, key=lambda s: (not s.has_fast_generate, -len(s.parts), s)):
        parts = ", ".join(support.parts) or "nothing"
        loop, loss = ("yes" if has_it else "no" for has_it in support[1:])
        print(f"| {parts} | {loop} | {loss} | {', '.join(rows[support])} |")
    for label, names in (("not tested: no tiny config runs", unbuilt), ("DIFFERS", different)):
        if names:
            print(f"| {label} | | | {', '.join(names)} |")
    return int(bool(different))


@contextlib.contextmanager
def _every_path_on_the_cpu() -> Iterator[None]:
    with (
        mock.patch.object(obstacles, "DEVICE_TYPES", ("cpu",)),
        mock.patch.multiple(torch_norm, DEVICE_TYPES=("cpu",), MIN_ELEMENTS=0),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def _assert_same(results_of: Callable[[Any], dict[str, Tensor]], patched: Any, stock: Any) -> None:
    try:
        torch.manual_seed(1)
        expected = results_of(stock)
    except Exception as error:  # Some types cannot train or generate as they are.
        lack = f"{stock.config.model_type} has no{results_of.__name__.replace('_', ' ')}"
        print(f"{lack}: {str(error)[:100]!r}", file=sys.stderr)
        return
    torch.manual_seed(1)
    actual = results_of(patched)
    assert actual.keys() == expected.keys(), f"one lacks {actual.keys() ^ expected.keys()}"
    # A gradient that should be zero, as that of a key's bias, is all rounding.
    noise = 1e-6 * max(
        each.nan_to_num().norm() for each in expected.values() if each.is_floating_point()
    )
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"the type of {name}"
        if wanted.is_floating_point():
            finite = wanted.isfinite()
            error_norm, norm = (got - wanted)[finite].norm(), wanted[finite].norm()
            assert error_norm <= _TOLERANCE * norm + noise, (
                f"{name}, by {error_norm:.2g} in {norm:.2g}"
            )
        else:
            assert torch.equal(got, wanted), name


def _batch() -> dict[str, Tensor]:
    """Two sequences, longer than a window. One is padded on the left."""
    mask = torch.arange(9) >= torch.tensor([[0], [3]])
    tokens = torch.randint(3, tiny_models.VOCABULARY, mask.shape)
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


@torch.no_grad()
def _logits(model: Any) -> dict[str, Tensor]:
    inputs = _batch()
    return {"logits": model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]}


def _loss_and_gradients(model: Any) -> dict[str, Tensor]:
    tokens = torch.randint(3, tiny_models.VOCABULARY, (2, 9))
    model.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"the loss": loss.detach(), **gradients}


def _generation(model: Any) -> dict[str, Tensor]:
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    result = model.generate(**_batch(), **options, return_dict_in_generate=True, output_logits=True)
    return {"generated tokens": result.sequences, "their logits": torch.stack(result.logits)}


if __name__ == "__main__":
    sys.exit(main())
