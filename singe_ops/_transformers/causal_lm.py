"""Whole language models: the outer part of a decoding step, and the choice of loop.

`generate` prepares a request and hands it to its class's `_sample`, for greedy search and sampling
alike. Only that method is replaced.
"""

import logging
import sys
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import masking_utils

from singe_ops._fuse import fuse
from singe_ops._transformers.generation import decoder, loop, obstacles
from singe_ops._transformers.generation.cache import GraphCache
from singe_ops._transformers.guard import Function, Guard
from singe_ops._transformers.loss import class_with_logits
from singe_ops._transformers.projection import project
from singe_ops._transformers.replacement import Patched

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MASK_FUNCTIONS = ("create_causal_mask", "create_sliding_window_causal_mask")

_logger = logging.getLogger("singe_ops")


class CausalLM(Patched):
    # No annotation for `config` here: transformers would take it for the class of the config.
    decoded_children = ("model.norm", "model.rotary_emb")

    _roles: ClassVar[tuple[str, str]] = ("llama model", "causal lm")

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        if obstacle := self.graph_obstacle() or obstacles.of_request(self, *args, **kwargs):
            _logger.info("generate takes transformers' own loop, because %s", obstacle)
            return self.stock._sample(self, *args, **kwargs)
        return loop.generate(self, *args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.release()  # Whoever moves a model off the GPU wants the memory back.
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def release(self) -> None:
        decoder.release(self)

    def graph_obstacle(self) -> str | None:
        """Why no request can be decoded from a CUDA graph at present, if so."""
        return obstacles.of_model(self)

    def decoding_obstacle(self) -> str | None:
        body = self._modules["model"]
        modeling = sys.modules[self.stock.__module__]
        forward = class_with_logits(type(self)).forward
        if type(body).__module__ != modeling.__name__ or forward != self.stock.forward:
            return "something else has replaced its body or its forward"
        guard = Guard(
            Function(type(body), "forward", self._roles[:1]),
            Function(self.stock, "forward", self._roles[1:]),
        )
        if objection := guard.check():
            return objection
        for name in _MASK_FUNCTIONS:
            if getattr(modeling, name, None) not in (None, getattr(masking_utils, name)):
                return f"something else has replaced {name}"
        indices = [
            layer.self_attn.layer_idx
            for layer in body.layers
            if hasattr(layer, "decode_step") and hasattr(layer.self_attn, "decode_step")
        ]
        if indices != list(range(len(body.layers))) or len(indices) != len(self.layer_windows()):
            return "its layers are not all patched, or not those that its config lists"
        return super().decoding_obstacle()

    def layer_windows(self) -> list[tuple[str, int | None]]:
        """The type of each layer, and how many keys a query sees there if not all."""
        config = self._modules["model"].config
        return [
            (each, config.sliding_window if each == _SLIDING else None)
            for each in self._layer_types(config)
        ]

    def decode_step(self, tokens: Tensor, caches: list[GraphCache]) -> Tensor:
        """The float32 logits that follow `tokens`, `[B]`. `caches` has an entry for each layer."""
        body = self._modules["model"]
        x = body.embed_tokens(tokens[:, None])[:, 0]
        for layer, cache in zip(body.layers, caches, strict=True):
            x = layer.decode_step(x, cache)
        return project(x, self._modules["lm_head"], norm=body.norm, dtype=torch.float32)[0]

    def _layer_types(self, config: Any) -> list[str]:
        return [_FULL for _ in range(config.num_hidden_layers)]


class MistralCausalLM(CausalLM):
    _roles = ("mistral model", "causal lm")

    def _layer_types(self, config: Any) -> list[str]:
        layer_type = _FULL if config.sliding_window is None else _SLIDING
        return [layer_type for _ in range(config.num_hidden_layers)]


class QwenCausalLM(CausalLM):
    _roles = ("qwen model", "causal lm")

    def _layer_types(self, config: Any) -> list[str]:
        return list(config.layer_types[: config.num_hidden_layers])


class GemmaCausalLM(QwenCausalLM):
    """It may cap its logits."""

    _roles = ("gemma model", "gemma causal lm")

    def decode_step(self, tokens: Tensor, caches: list[GraphCache]) -> Tensor:
        logits = super().decode_step(tokens, caches)
        config: Any = self.config
        cap = config.final_logit_softcapping
        return logits if cap is None else _softcap(logits, cap)


@fuse
def _softcap(logits: Tensor, cap: float) -> Tensor:
    return torch.tanh(logits / cap) * cap
