"""The steps that are timed, and their targets."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Steps = Iterator[list[Tensor]]
"""Each `next` runs one step, and gives the results to compare."""

_TINY_DIVISOR = 64


@dataclass(frozen=True)
class Row:
    name: str
    attention: str
    kind: Callable[[Any, "Row"], Steps]
    batch: int
    length: int
    min_speedup: float
    must_beat_liger: bool = False

    def steps(self, model: Any) -> Steps:
        """The same inputs at every call."""
        model.set_attn_implementation(self.attention)
        model.train(self.kind is training)
        torch.manual_seed(0)
        return self.kind(model, self)

    def tiny(self) -> "Row":
        return dataclasses.replace(self, length=self.length // _TINY_DIVISOR)


def prefill(model: Any, row: Row) -> Steps:
    """Fills a new cache, and gives the logits of the last token."""
    for tokens in itertools.repeat(_tokens(model, row.batch, row.length)):
        with torch.no_grad():
            logits = model(tokens, use_cache=True, logits_to_keep=1).logits
        yield [logits]


def training(model: Any, row: Row) -> Steps:
    """Forward and backward without the head."""
    tokens = _tokens(model, row.batch, row.length)
    gradient = torch.randn(
        *tokens.shape, model.config.hidden_size, dtype=model.dtype, device=model.device
    )
    first = model.model.layers[0]
    while True:
        hidden = model.model(tokens, use_cache=False).last_hidden_state
        hidden.backward(gradient.clone())  # Liger's norm overwrites its incoming gradient.
        results = [
            hidden.detach(),
            first.input_layernorm.weight.grad,
            first.mlp.up_proj.weight.grad,
        ]
        model.zero_grad()
        yield results


def _tokens(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device=model.device)


ROWS = (
    Row("sdpa.prefill", "sdpa", prefill, 4, 2048, min_speedup=1.4, must_beat_liger=True),
    Row("sdpa.training", "sdpa", training, 2, 2048, min_speedup=1.3, must_beat_liger=True),
    Row("eager.prefill", "eager", prefill, 4, 2048, min_speedup=2.5),
    Row("eager.training", "eager", training, 2, 2048, min_speedup=2.0),
)
