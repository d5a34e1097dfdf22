"""The requests that are timed, and their targets."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import torch

from benchmarks.generate.models import FAMILIES, LLAMA_1B, LLAMA_8B, QWEN3, QWEN3_MOE

_SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


@dataclass(frozen=True)
class Row:
    name: str
    model: str
    batch: int
    length: int
    min_speed: float | None = None
    timed: Literal["token", "request", "first call"] = "token"
    new_tokens: int = 64
    padded: bool = False
    sampled: bool = False
    min_speedup: float | None = None
    """Over stock, which is then always timed."""

    def request(self, model: Any) -> dict[str, Any]:
        """The arguments of `generate`. It looks for an end token as usual, and never picks one."""
        device, shape = model.device, (self.batch, self.length)
        # Sequences are padded on the left, by up to half their length.
        padding = torch.arange(self.batch, device=device) * (self.length // 2) // self.batch
        mask = torch.arange(self.length, device=device) >= padding[:, None] * self.padded
        return {
            "input_ids": torch.randint(
                2, model.config.get_text_config().vocab_size, shape, device=device
            )
            * mask,
            "attention_mask": mask.long(),
            "min_new_tokens": self.new_tokens,
            "max_new_tokens": self.new_tokens,
            "do_sample": self.sampled,
            **(_SAMPLING if self.sampled else {}),
        }

    def tiny(self) -> "Row":
        return dataclasses.replace(self, length=min(self.length // 64, 32), new_tokens=8)


ROWS = (
    Row("llama1b.1x512", LLAMA_1B, 1, 512, 0.75, min_speedup=5),
    Row("llama1b.16x2048.padded", LLAMA_1B, 16, 2048, 0.65, padded=True, sampled=True),
    Row("llama1b.1x32768", LLAMA_1B, 1, 32768, 0.75),
    Row("llama1b.request", LLAMA_1B, 1, 400, 0.5, timed="request"),
    Row("qwen3.1x512", QWEN3, 1, 512, 0.42, sampled=True, min_speedup=5),
    Row("qwen3moe.1x512", QWEN3_MOE, 1, 512, 0.55, min_speedup=5),
    *(Row(f"family.{name}", name, 1, 512, new_tokens=24, min_speedup=5) for name in FAMILIES),
    Row("llama8b.1x512", LLAMA_8B, 1, 512, 0.90),
    *(Row(f"llama8b.{batch}x512", LLAMA_8B, batch, 512, 0.75) for batch in (2, 4, 8, 16)),
    Row("first_call", LLAMA_1B, 1, 400, timed="first call"),
)

# How much longer than later calls the first may take, by the state of the disk cache.
MAX_FIRST_CALL_MS = {"cold": 4000.0, "from disk": 500.0}
