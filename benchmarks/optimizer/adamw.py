"""AdamW as a fused function, and the parameters of GPT-2."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import singe_ops

LR, BETAS, EPS, WEIGHT_DECAY = 1e-3, (0.9, 0.95), 1e-8, 0.1


def gpt2_shapes(width: int = 768, layers: int = 12) -> list[tuple[int, ...]]:
    norm = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [shape for weight in linears for shape in (weight, weight[1:])] + 2 * norm
    return [(50257, width), (1024, width), *block * layers, *norm]


@singe_ops.fuse
def adamw_(param: Tensor, grad: Tensor, mean: Tensor, square: Tensor, lr: float, step: int) -> None:
    beta1, beta2 = BETAS
    param.mul_(1 - lr * WEIGHT_DECAY)
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = square.sqrt() / math.sqrt(1 - beta2**step) + EPS
    param.addcdiv_(mean, denominator, value=-lr / (1 - beta1**step))


class AdamW:
    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = list(params)
        self._moments = [list(map(torch.zeros_like, params)) for _ in range(2)]
        self._steps = 0

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        grads = [param.grad for param in self._params]
        adamw_.foreach(self._params, grads, *self._moments, LR, self._steps)  # type: ignore[attr-defined]
