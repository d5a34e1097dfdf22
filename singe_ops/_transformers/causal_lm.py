"""Whole language models: the head in a decoding step, and the choice of loop.

`generate` prepares a request and hands it to its class's `_sample`, for greedy search and sampling
alike. Only that method is replaced.
"""

import logging
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from singe_ops._fuse import fuse
from singe_ops._transformers.body import Body
from singe_ops._transformers.generation import loop, obstacles, pool
from singe_ops._transformers.generation.cache import GraphCache
from singe_ops._transformers.known_code import UnrecognisedError
from singe_ops._transformers.loss import class_with_logits
from singe_ops._transformers.projection import project
from singe_ops._transformers.replacement import Patched

_logger = logging.getLogger("singe_ops")


class _Variant(NamedTuple):
    caps_logits: bool = False
    divides_logits: bool = False


class CausalLM(Patched):
    # No annotation for `config` here: transformers would take it for the class of the config.
    variants: ClassVar[dict[str, _Variant]] = {
        "causal lm": _Variant(),
        "gemma causal lm": _Variant(caps_logits=True),
        "granite causal lm": _Variant(divides_logits=True),
        "mixtral causal lm": _Variant(),
        "gemma3 multimodal lm": _Variant(),
        "llava lm": _Variant(),
        "qwen-vl lm": _Variant(),
    }
    variant: ClassVar[_Variant]

    @classmethod
    def called_children(cls) -> list[str]:
        return ["model", "lm_head"]

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        if obstacle := self.graph_obstacle() or obstacles.of_request(self, *args, **kwargs):
            _logger.info("generate takes transformers' own loop, because %s", obstacle)
            return self.stock._sample(self, *args, **kwargs)
        return loop.generate(self, *args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.release()  # Whoever moves a model off the GPU wants the memory back.
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def release(self) -> None:
        pool.release(self)

    def has_patched_forward(self) -> bool:
        return class_with_logits(type(self)).forward is self.stock.forward

    def body(self) -> Body:
        return Body(self._modules["model"])

    def graph_obstacle(self) -> str | None:
        """Why no request can be decoded from a CUDA graph at present, if so."""
        return obstacles.of_model(self)

    def decoding_obstacle(self) -> str | None:
        try:
            self.body().check()
        except UnrecognisedError as error:
            return str(error)
        return super().decoding_obstacle()

    def decode_step(self, tokens: Tensor, caches: list[GraphCache]) -> Tensor:
        """The float32 logits that follow `tokens`, `[B]`. `caches` has an entry for each layer."""
        body, head = self.body(), self._modules["lm_head"]
        x = body.decode_step(tokens, caches)
        (logits,) = project(x, head, norm=body.stack.norm, dtype=torch.float32)
        config: Any = self.config
        if self.variant.caps_logits and config.final_logit_softcapping is not None:
            return _softcap(logits, config.final_logit_softcapping)
        return logits / config.logits_scaling if self.variant.divides_logits else logits


@fuse
def _softcap(logits: Tensor, cap: float) -> Tensor:
    return torch.tanh(logits / cap) * cap
