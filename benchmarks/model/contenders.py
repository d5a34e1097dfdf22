"""The ways to run one step. All contenders of a row share their weights and inputs."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

import singe_ops
from benchmarks.generate.models import sharing_weights
from benchmarks.harness.result import SINGE

STOCK, COMPILED, LIGER = "stock", "compiled", "liger"
PEERS = (STOCK, COMPILED, LIGER)


@dataclass(frozen=True)
class Contender:
    call: Any
    """A model, or a function of the hidden states, the head's weight and the targets."""
    active: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Whatever must hold in the process while it runs."""


def for_model(name: str, stock: Any, keep_logits: bool) -> Contender:
    model = sharing_weights(stock)
    if name == LIGER:
        return _with_liger(model)
    if name == COMPILED:
        model.compile(dynamic=False)
    if name == SINGE and (report := singe_ops.patch(model, keep_logits=keep_logits)).left:
        raise RuntimeError(f"the patch left some modules alone\n{report}")
    return Contender(model)


def for_head(name: str) -> Contender:
    if name == LIGER:
        liger = importlib.import_module("liger_kernel.transformers.functional")
        return Contender(liger.liger_fused_linear_cross_entropy)
    if name == COMPILED:
        return Contender(torch.compile(_eager_head, dynamic=False, fullgraph=True))
    return Contender(singe_ops.linear_cross_entropy if name == SINGE else _eager_head)


def _eager_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), target)


def _with_liger(model: Any) -> Contender:
    """Liger also rewrites transformers' module. That is undone here, and redone for each run."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    liger = importlib.import_module("liger_kernel.transformers")
    modeling = sys.modules[type(base).__module__]
    with mock.patch.dict(vars(modeling)):
        getattr(liger, f"apply_liger_kernel_to_{base.config.model_type}")(model=base)
        rope = modeling.apply_rotary_pos_emb
    return Contender(model, lambda: mock.patch.object(modeling, "apply_rotary_pos_emb", rope))
