"""What lies under a model's head: a stack of layers, which a multimodal model may wrap.

Their classes stay as they are. A decoding step stands in for their `forward`, masks included, so it
runs only if that is known.
"""

from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import masking_utils

from singe_ops._transformers.attention import Attention
from singe_ops._transformers.decoder_layer import DecoderLayer
from singe_ops._transformers.fingerprint import module_of
from singe_ops._transformers.generation.cache import GraphCache
from singe_ops._transformers.guard import role_of_class
from singe_ops._transformers.known_code import UnrecognisedError, role_of
from singe_ops._transformers.norm import Norm
from singe_ops._transformers.rotary import Rotary

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MASK_FUNCTIONS = (
    "create_causal_mask",
    "create_masks_for_generate",
    "create_sliding_window_causal_mask",
)


class _Variant(NamedTuple):
    windows: Literal["none", "all layers", "by layer type"]
    scales_embeddings: bool = False
    has_axes: bool = False
    """Positions are those along three axes, which may follow those of the text."""


_STACKS = {
    "llama model": _Variant("none"),
    "gemma3 model": _Variant("by layer type"),
    "granite model": _Variant("none", scales_embeddings=True),
    "mistral model": _Variant("all layers"),
    "qwen model": _Variant("by layer type"),
    "qwen-vl text model": _Variant("by layer type", has_axes=True),
}

# The inputs of each wrapper that have no effect after the prompt.
_IMAGES = {"pixel_values", "mm_encoder_outputs"}
_WRAPPERS = {
    "gemma3 multimodal model": _IMAGES,
    "llava model": {
        *_IMAGES,
        "image_sizes",
        "vision_feature_layer",
        "vision_feature_select_strategy",
    },
    "qwen-vl model": {
        *_IMAGES,
        "image_grid_thw",
        "mm_token_type_ids",
        "pixel_values_videos",
        "second_per_grid_ts",
        "video_grid_thw",
    },
}


class Body:
    """A view of `model.model`. All but `check` and `towers` assume that `check` has passed."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer
        self.stack = outer._modules.get("language_model", outer)

    def check(self) -> None:
        """Raises `UnrecognisedError` unless `decode_step` computes what a call does."""
        role_of_class(type(self.stack), *_STACKS)
        stack, config = self.stack, self.stack.config
        if stack is not self._outer:
            self._check_wrapper()
        for modeling in {module_of(type(each).forward) for each in (stack, self._outer)}:
            for name in _MASK_FUNCTIONS:
                if getattr(modeling, name, None) not in (None, getattr(masking_utils, name)):
                    raise UnrecognisedError(f"something else has replaced {name}")
        if not getattr(config, "is_causal", True) or getattr(
            config, "use_bidirectional_attention", False
        ):
            raise UnrecognisedError("its masks are not causal")
        for name, kind in (("norm", Norm), ("rotary_emb", Rotary)):
            if not isinstance(getattr(stack, name), kind):
                raise UnrecognisedError(f"its {name} is not patched")
        self._check_layers()

    def towers(self) -> set[Any]:
        """The modules that only a prompt goes through."""
        return set() if self.stack is self._outer else set(self._outer.children()) - {self.stack}

    def prompt_inputs(self) -> set[str]:
        return _WRAPPERS.get(role_of(type(self._outer).forward) or "", set())

    def layer_windows(self) -> list[tuple[str, int | None]]:
        """The type of each layer, and how many keys a query sees there if not all."""
        config, windows = self.stack.config, self.variant.windows
        if windows == "by layer type":
            types = config.layer_types[: config.num_hidden_layers]
        else:
            slides = windows == "all layers" and config.sliding_window is not None
            types = [_SLIDING if slides else _FULL] * config.num_hidden_layers
        return [(each, config.sliding_window if each == _SLIDING else None) for each in types]

    def last_positions(self, positions: Tensor, batch: int) -> Tensor:
        """Those of a prompt's last token, as the rotary embedding gets them."""
        positions = positions[..., -1:]
        if not self.variant.has_axes:
            return positions.expand(batch, 1).clone()
        if positions.dim() == 3 and len(positions) == 4:
            positions = positions[1:]
        return positions.expand(3, batch, 1).clone()

    def decode_step(self, tokens: Tensor, caches: list[GraphCache]) -> Any:
        """What the last norm gets for `tokens`, `[B]`. `caches` has an entry for each layer."""
        stack = self.stack
        x = stack.embed_tokens(tokens[:, None])[:, 0]
        if self.variant.scales_embeddings:
            x = x * stack.embedding_multiplier
        for layer, cache in zip(stack.layers, caches, strict=True):
            x = layer.decode_step(x, cache)
        return x

    @property
    def variant(self) -> _Variant:
        return _STACKS[role_of(type(self.stack).forward) or ""]

    def _check_wrapper(self) -> None:
        outer = self._outer
        role = role_of_class(type(outer), *_WRAPPERS)
        if outer.get_input_embeddings() is not self.stack.embed_tokens:
            raise UnrecognisedError("it has an embedding of its own")
        if role == "gemma3 multimodal model":  # It builds the masks, and may blank image tokens.
            if role_of(type(self.stack).forward) != "gemma3 model":
                raise UnrecognisedError("its language model is not Gemma's")
            if outer.vocab_size <= outer.config.image_token_id < self.stack.config.vocab_size:
                raise UnrecognisedError("its vocabulary has grown to include the image token")

    def _check_layers(self) -> None:
        layers, tables = self.stack.layers, self.stack.rotary_emb.variant
        for index, layer in enumerate(layers):
            if not (isinstance(layer, DecoderLayer) and isinstance(layer.self_attn, Attention)):
                raise UnrecognisedError(f"layer {index} or its attention is not patched")
            if layer.self_attn.layer_idx != index:
                raise UnrecognisedError(f"layer {index} uses the cache of another")
            if layer.self_attn.rope_form.has_pair_tables != tables.has_pair_tables:
                raise UnrecognisedError(f"layer {index} expects other rotary tables")
        if tables.has_axes != self.variant.has_axes:
            raise UnrecognisedError("its rotary embedding expects other positions")
        if len(layers) != len(self.layer_windows()):
            raise UnrecognisedError("its layers are not those that its config lists")
