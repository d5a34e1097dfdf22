"""The functions, and the inputs that they are timed on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import ops
from benchmarks.harness.case import Accuracy, Args, Case, Function, Op, map_tensors, meta


@dataclass(frozen=True)
class Workload:
    case: Case
    min_speed: float = 0.90
    has_backward: bool = True


@dataclass(frozen=True, eq=False)
class IndexedCase(Case):
    """Its integers index a dim of the first argument, and repeat no sooner than they have to."""

    dim: int

    def random_args(self, device: str = "cuda", seed: int = 0) -> Args:
        generator, bound = torch.Generator(device).manual_seed(seed), self.args[0].shape[self.dim]

        def in_range(x: Tensor) -> Tensor:
            if x.is_floating_point():
                return x
            order = torch.randperm(max(bound, x.numel()), generator=generator, device=device)
            return order[: x.numel()].view(x.shape).remainder(bound)

        args: Args = map_tensors(in_range, super().random_args(device, seed))
        return args


def cross_entropy(x: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(x.float(), target)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def modulated_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def combine_experts(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    return (x[index] * weight[..., None]).sum(1)


def _fused(function: Function) -> Op:
    return Op(function.__name__, function, Accuracy.ROUNDED_EACH_STEP, fused=True)


def _half(*sizes: int) -> Tensor:
    return meta(torch.bfloat16, *sizes)


_VOCABULARY = 128_256
_IMAGES = _half(8, 320, 128, 128).contiguous(memory_format=torch.channels_last)

WORKLOADS = {
    "cross_entropy": Workload(
        IndexedCase(_fused(cross_entropy), (_half(4096, _VOCABULARY), meta(torch.int64, 4096)), 1)
    ),
    "rms_norm": Workload(_fused(rms_norm).on(_half(16384, 4096), _half(4096))),
    "layer_norm": Workload(_fused(layer_norm).on(_half(32768, 1024), _half(1024), _half(1024))),
    "modulated_norm": Workload(
        _fused(modulated_norm).on(_half(4, 4096, 3072), _half(4, 3072), _half(4, 3072))
    ),
    "group_norm_silu": Workload(_fused(group_norm_silu).on(_IMAGES, _half(320), _half(320)), 0.75),
    "softmax.few_rows": Workload(_fused(softmax).on(meta(torch.float32, 64, _VOCABULARY)), 0.75),
    "softmax.many_rows": Workload(_fused(softmax).on(_half(2048, _VOCABULARY))),
    "quantize": Workload(_fused(quantize).on(_half(8192, 7168)), has_backward=False),
    "rope": Workload(
        ops.ROPE_BY_HALVES.on(_half(4, 32, 2048, 128), _half(2048, 128), _half(2048, 128))
    ),
    "combine_experts": Workload(
        IndexedCase(
            _fused(combine_experts),
            (_half(32768, 2048), meta(torch.int64, 4096, 8), _half(4096, 8)),
            0,
        )
    ),
}
