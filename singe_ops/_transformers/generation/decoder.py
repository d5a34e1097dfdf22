"""A model's step with its buffers and its graph."""

import functools
import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from singe_ops._fuse import fuse
from singe_ops._transformers.generation.cache import GraphCache
from singe_ops._transformers.generation.graph import Graph
from singe_ops._transformers.generation.snapshot import snapshot

# By model, why its step goes without a graph.
capture_failures: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class Decoder:
    """It serves one request at a time. It holds no reference to the model, which owns it."""

    def __init__(self, model: Any, like: Tensor, has_mask: bool) -> None:
        body = model.body()
        windows, rotary = body.layer_windows(), body.stack.rotary_emb
        self._layer_types = [layer_type for layer_type, _ in windows]
        self._caches = {
            layer_type: GraphCache(window, like, rotary.count_pairs(layer_type), has_mask)
            for layer_type, window in dict(windows).items()
        }
        self._tokens = like.new_zeros(len(like), dtype=torch.long)
        self._graph: Graph | None = None
        self._captured_capacities: list[int] = []
        self._is_capturable = True
        self._keeps_frequencies = not rotary.follows_length()

    @property
    def may_run_ahead(self) -> bool:
        """Whether a step whose logits are not needed leaves no trace in the model."""
        return self._is_capturable and self._keeps_frequencies

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches.values())

    def load(
        self, model: Any, source: Any, mask: Tensor | None, positions: Tensor, free: bool
    ) -> None:
        """Starts a request from transformers' cache of its prompt."""
        body = model.body()
        self._positions = body.last_positions(positions, len(self._tokens))
        self._positions_of_pairs = body.stack.rotary_emb.positions_of_pairs(self._positions)
        self._steps = 0
        for layer_type, cache in self._caches.items():
            indices = (i for i, each in enumerate(self._layer_types) if each == layer_type)
            cache.load({index: source.layers[index] for index in indices}, mask, free)

    def step(self, model: Any, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens`. The next step may overwrite them."""
        self._steps += 1
        rotary = model.body().stack.rotary_emb
        for layer_type, cache in self._caches.items():
            cache.add_position()
            _feed(self._tokens, tokens, cache.lengths, cache.length)
            rotation = rotary.frequencies_at(self._positions, self._steps, layer_type)
            cache.write_tables(self._positions_of_pairs, self._steps, *rotation)

        capacities = [cache.capacity for cache in self._caches.values()]
        if capacities != self._captured_capacities and self._is_capturable:
            self._graph, self._captured_capacities = None, capacities
            return self._run_and_capture(model)
        return self._run(model) if self._graph is None else self._graph.replay()

    def hand_back(self, target: Any, count: int) -> None:
        """Appends the first `count` new tokens to the cache that `load` was given."""
        for index, layer_type in enumerate(self._layer_types if count else ()):
            target.update(*self._caches[layer_type].new_tokens(index, count), index)

    def _run(self, model: Any) -> Tensor:
        caches = [self._caches[layer_type] for layer_type in self._layer_types]
        logits: Tensor = model.decode_step(self._tokens, caches)
        return logits

    def _run_and_capture(self, model: Any) -> Tensor:
        before = snapshot(model)
        logits = self._run(model)
        if snapshot(model) != before:
            self._give_up(model, "a module changes its own attributes when it is called")
        elif logits.is_cuda:
            try:
                self._graph = Graph(functools.partial(self._run, model), logits.device)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                cause = str(error.__context__ or error).partition("\n")[0]
                self._give_up(model, f"its step cannot be captured: {cause}")
        return logits

    def _give_up(self, model: Any, reason: str) -> None:
        """This request goes on without a graph, and later ones take transformers' loop."""
        self._is_capturable = False
        capture_failures[model] = reason
        warnings.warn(
            f"singe_ops: generate goes without CUDA graphs, because {reason}", stacklevel=1
        )


@fuse
def _feed(buffer: Tensor, tokens: Tensor, lengths: Tensor, length: int) -> None:
    buffer.copy_(tokens)
    lengths.fill_(length)
