"""The steps that are timed, and their targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from benchmarks.generate.models import (
    LLAMA_1B,
    QWEN3,
    QWEN3_MOE,
    sharing_weights,
    stock_and_patched,
    without_cudnn,
)
from benchmarks.model import contenders
from benchmarks.model.contenders import COMPILED, LIGER, STOCK, Contender

_TINY_DIVISOR = 64
_LORA_RANK = 16


class Target(NamedTuple):
    """singe's time or memory is at most `share` of that of `peer`."""

    figure: Literal["ms", "gib"]
    share: float
    peer: str


class Job(NamedTuple):
    """A row on a device. `step` runs a contender's `call` once, and gives results to compare."""

    contender: Callable[[str], Contender]
    step: Callable[[Any], list[Tensor]]
    counts_inputs: bool
    """Whether its memory is the whole peak, or only what a step adds."""


@dataclass(frozen=True)
class ModelRow:
    name: str
    targets: tuple[Target, ...]
    model: str = LLAMA_1B
    attention: str = "sdpa"
    batch: int = 4
    length: int = 2048
    trains: bool = True
    keep_logits: bool = False
    has_adapters: bool = False
    """LoRA on all projections, with checkpointing and autocast."""

    def job(self, device: str) -> Job:
        stock = sharing_weights(stock_and_patched(self.model, device)[0])
        stock.set_attn_implementation(self.attention)
        stock.requires_grad_(True)
        if self.has_adapters:
            stock = _with_adapters(stock)
        stock.train(self.trains)
        length = self.length if device == "cuda" else self.length // _TINY_DIVISOR
        tokens = torch.randint(stock.config.vocab_size, (self.batch, length), device=device)

        def prefill(model: Any) -> list[Tensor]:
            with torch.no_grad(), without_cudnn():
                return [model(tokens, use_cache=True, logits_to_keep=1).logits]

        def training(model: Any) -> list[Tensor]:
            model.zero_grad()  # A contender that failed may have left some.
            with torch.autocast(device, torch.bfloat16, enabled=self.has_adapters):
                output = model(input_ids=tokens, labels=tokens, use_cache=False)
            output.loss.backward()
            gradients = [p.grad for p in model.parameters() if p.requires_grad]
            model.zero_grad()
            return [output.loss.detach().float(), gradients[1], gradients[-1]]

        return Job(
            lambda name: contenders.for_model(name, stock, self.keep_logits),
            training if self.trains else prefill,
            counts_inputs=True,
        )


@dataclass(frozen=True)
class HeadRow:
    """A head with its loss, forward and backward."""

    tokens: int
    hidden: int
    vocabulary: int
    targets: tuple[Target, ...]

    @property
    def name(self) -> str:
        return f"head.{self.tokens}x{self.hidden}x{self.vocabulary}"

    def job(self, device: str) -> Job:
        sizes = self.tokens, self.hidden, self.vocabulary
        tokens, hidden, vocabulary = (n if device == "cuda" else int(n**0.5) for n in sizes)
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
        weight = torch.randn(vocabulary, hidden, dtype=x.dtype, device=device) / hidden**0.5
        target = torch.randint(vocabulary, (tokens,), device=device)
        leaves = x.requires_grad_(), weight.requires_grad_()

        def step(function: Any) -> list[Tensor]:
            loss = function(*leaves, target)
            return [loss.detach().float(), *torch.autograd.grad(loss, leaves)]

        return Job(contenders.for_head, step, counts_inputs=False)


Row = ModelRow | HeadRow


def _with_adapters(model: Any) -> Any:
    import peft

    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=_LORA_RANK, target_modules="all-linear")
    return peft.get_peft_model(model, config)


_HEAD = Target("ms", 1.03, COMPILED), Target("gib", 0.75, COMPILED)
_LONG_HEAD = Target("ms", 1.03, COMPILED), Target("gib", 0.25, COMPILED)

ROWS: tuple[Row, ...] = (
    ModelRow("sdpa.prefill", (Target("ms", 1 / 1.4, STOCK), Target("ms", 1, LIGER)), trains=False),
    ModelRow("sdpa.training", (Target("ms", 0.90, LIGER), Target("gib", 1.15, LIGER))),
    ModelRow(
        "sdpa.training.logits",
        (Target("ms", 0.92, LIGER), Target("gib", 1, COMPILED)),
        keep_logits=True,
    ),
    ModelRow("eager.prefill", (Target("ms", 1 / 2.5, STOCK),), attention="eager", trains=False),
    ModelRow("eager.training", (Target("ms", 1 / 2, STOCK),), attention="eager", batch=2),
    ModelRow(
        "lora.training",
        (Target("ms", 0.70, LIGER), Target("gib", 1.35, LIGER)),
        QWEN3,
        has_adapters=True,
    ),
    ModelRow("moe.training", (Target("ms", 1 / 1.2, STOCK),), QWEN3_MOE, keep_logits=True),
    HeadRow(8192, 2048, 128_256, _HEAD),
    HeadRow(8192, 4096, 151_936, _HEAD),
    HeadRow(8192, 768, 50_257, _HEAD),
    HeadRow(65_536, 2048, 128_256, _LONG_HEAD),
    HeadRow(65_536, 4096, 151_936, _LONG_HEAD),
)
