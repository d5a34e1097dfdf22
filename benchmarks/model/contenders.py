"""Three copies of one Llama, which share their weights."""

import contextlib
import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

import singe_ops
from benchmarks.harness.result import SINGE

STOCK, LIGER = "stock", "liger"

FULL_SIZE: dict[str, Any] = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 4096,
}
TINY = FULL_SIZE | {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}


@dataclass(frozen=True)
class Contender:
    model: Any
    active: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Whatever must hold in the process while the model runs."""


def build_llama(sizes: dict[str, Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)  # type: ignore[no-untyped-call]


def with_singe(stock: Any) -> Contender:
    model = _sharing_weights(stock)
    report = singe_ops.patch(model)
    if report.left:
        raise RuntimeError(f"the patch left some modules alone\n{report}")
    return Contender(model)


def with_liger(stock: Any) -> Contender:
    """Liger also rewrites transformers' module. That is undone here, and redone for each run."""
    liger = importlib.import_module("liger_kernel.transformers")
    model = _sharing_weights(stock)
    with mock.patch.dict(vars(modeling_llama)):
        liger.apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        rope = modeling_llama.apply_rotary_pos_emb
    return Contender(model, lambda: mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope))


def _sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


PATCHES: dict[str, Callable[[Any], Contender]] = {LIGER: with_liger, SINGE: with_singe}
