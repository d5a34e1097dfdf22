"""The steps that are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch._dynamo
from torch import Tensor

from benchmarks.harness import inductor
from benchmarks.harness.case import Function
from benchmarks.layer.llama import LAYERS, Cache, GrowingCache, StaticCache, Weights

# That of token embeddings. A larger input would drown the layer's own work in the residual.
_INPUT_SCALE = 0.02
_SPARE_SLOTS = 64


class Step(NamedTuple):
    run: Callable[[], list[Tensor]]
    # From the results of a run to what is compared. It is not timed.
    observe: Callable[[list[Tensor]], list[Tensor]] = list


@dataclass(frozen=True)
class Row:
    name: str
    kind: Callable[[Function, Weights, "Row"], Step]
    batch: int
    # The tokens of a prompt, or those in the cache.
    length: int
    mode: str | None = None

    def step(self, contender: str, weights: Weights) -> Step:
        """Every contender gets its own copy of the same inputs. The first run compiles."""
        torch.manual_seed(0)
        return self.kind(inductor.compiled(LAYERS[contender], self.mode), weights, self)


def prefill(layer: Function, weights: Weights, row: Row) -> Step:
    return Step(_inference(layer, weights, _inputs(weights, row.batch, row.length), None))


def decode_growing(layer: Function, weights: Weights, row: Row) -> Step:
    cache = GrowingCache(*_keys_and_values(weights, row.batch, row.length))
    for tensor in cache:
        # As it would be after a real loop's second step.
        torch._dynamo.maybe_mark_dynamic(tensor, 2)
    return Step(
        _inference(layer, weights, _inputs(weights, row.batch, 1), cache),
        lambda results: [*results, *(tensor[:, :, row.length] for tensor in results[1:])],
    )


def decode_static(layer: Function, weights: Weights, row: Row) -> Step:
    capacity = row.length + _SPARE_SLOTS
    stored = _keys_and_values(weights, row.batch, capacity)
    for tensor in stored:
        # CUDA graphs may write in place only to tensors that stay where they are.
        torch._dynamo.mark_static_address(tensor)
    slots = torch.arange(capacity, device=stored[0].device)
    visible = (slots <= row.length).repeat(row.batch, 1, 1, 1)
    cache = StaticCache(*stored, slots.new_tensor([row.length]), visible)
    return Step(
        _inference(layer, weights, _inputs(weights, row.batch, 1), cache),
        lambda results: [*results, *stored, *(tensor[:, :, row.length] for tensor in stored)],
    )


def training(layer: Function, weights: Weights, row: Row) -> Step:
    """Forward and backward. It gives the output and every gradient."""
    x, cos, sin = _inputs(weights, row.batch, row.length)
    leaves = [x.requires_grad_(), *weights.parameters()]
    incoming = torch.randn_like(x)

    def run() -> list[Tensor]:
        (output,) = layer(weights, x, cos, sin, None)
        return [output.detach(), *torch.autograd.grad(output, leaves, incoming)]

    return Step(run)


def _inference(
    layer: Function, weights: Weights, inputs: tuple[Tensor, ...], cache: Cache
) -> Callable[[], list[Tensor]]:
    def run() -> list[Tensor]:
        with torch.no_grad():
            results: list[Tensor] = layer(weights, *inputs, cache)
        return results

    return run


def _inputs(weights: Weights, batch: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states, and the rotary embedding's cosines and sines."""
    x = _random(weights, batch, tokens, weights.sizes.hidden) * _INPUT_SCALE
    angles = _random(weights, 1, tokens, weights.sizes.head_dim // 2).repeat(1, 1, 2)
    return x, angles.cos(), angles.sin()


def _keys_and_values(weights: Weights, batch: int, length: int) -> tuple[Tensor, Tensor]:
    shape = (batch, weights.sizes.kv_heads, length, weights.sizes.head_dim)
    return _random(weights, *shape), _random(weights, *shape)


def _random(weights: Weights, *shape: int) -> Tensor:
    return weights.mlp_norm.new_empty(shape).normal_()


# A growing cache has no row with CUDA graphs, which would be recorded again for each length.
ROWS = (
    Row("training", training, 2, 2048),
    Row("prefill", prefill, 4, 2048),
    Row("decode.1x512.concat", decode_growing, 1, 512),
    Row("decode.1x512.static", decode_static, 1, 512),
    Row("decode.1x512.static_graphs", decode_static, 1, 512, "reduce-overhead"),
    Row("decode.16x2048.concat", decode_growing, 16, 2048),
    Row("decode.16x2048.static", decode_static, 16, 2048),
    Row("decode.16x2048.static_graphs", decode_static, 16, 2048, "reduce-overhead"),
)
