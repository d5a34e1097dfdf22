"""The three ways to use singe, each timed and checked beside stock code. Nothing is downloaded."""

import copy
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import singe_ops

_TIMED_RUNS = 3
# The CPU runs singe's portable path, which shows that the results agree and no more.
_CPU_DIVISOR = 16
# Many layers of rounding part two right answers by a few units in the last place.
_MAX_ERROR_IN_EPS = 16


class Job(NamedTuple):
    title: str
    stock: Callable[[], Tensor]
    singe: Callable[[], Tensor]


def _patched(device: str, dtype: torch.dtype, divisor: int) -> list[Job]:
    """A Llama with random weights."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=32768 // divisor,
        hidden_size=2048 // divisor,
        intermediate_size=8192 // divisor,
        num_hidden_layers=16 // divisor,
        num_key_value_heads=8,
        eos_token_id=None,
    )
    auto: Any = AutoModelForCausalLM
    with torch.device(device):
        stock = auto.from_config(config, dtype=dtype).eval()
        tokens = torch.randint(config.vocab_size, (4, 1024 // divisor))
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    singe_ops.patch(patched, keep_logits=False)

    def generate(model: Any) -> Tensor:
        """Both take the same tokens, or a near tie in random logits would set them apart."""
        output = model.eval().generate(
            tokens[:1],
            max_new_tokens=32,
            sequence_bias=[[[7], 1e4]],
            return_dict_in_generate=True,
            output_logits=True,
        )
        return torch.cat(output.logits)

    def train(model: Any) -> Tensor:
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))[-1]

    return [
        Job("patch: generate 32 tokens", lambda: generate(stock), lambda: generate(patched)),
        Job("patch: a training step", lambda: train(stock), lambda: train(patched)),
    ]


def _fused(device: str, dtype: torch.dtype, divisor: int) -> Job:
    def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]

    x = torch.randn(4, 4096 // divisor, 3072 // divisor, device=device, dtype=dtype)
    args, fused = (x, x[:, 0], x[:, 1]), singe_ops.fuse(modulate)
    return Job("fuse: a modulated layer norm", lambda: modulate(*args), lambda: fused(*args))


def _single_op(device: str, dtype: torch.dtype, divisor: int) -> Job:
    keys = torch.randn(16, 4096 // divisor, 8, 128, device=device, dtype=dtype).transpose(1, 2)
    return Job(
        "torch.ops.singe.repeat_kv",
        lambda: keys[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2),
        lambda: torch.ops.singe.repeat_kv(keys, 4),
    )


def _median_ms(run: Callable[[], Tensor]) -> float:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() * 1e3

    times = []
    for _ in range(_TIMED_RUNS):
        start = now()
        run()
        times.append(now() - start)
    return statistics.median(times)


def main() -> None:
    """Prints the timings, and exits with an error if a result is not stock's."""
    torch.manual_seed(0)
    if torch.cuda.is_available():
        setup = "cuda", torch.bfloat16, 1
        print(f"In bfloat16 on {torch.cuda.get_device_name()}.")
    else:
        setup = "cpu", torch.float32, _CPU_DIVISOR
        print("No GPU was found, so these are small jobs on the CPU, where singe is no faster.")
    jobs = [_fused(*setup), _single_op(*setup)]
    if importlib.util.find_spec("transformers"):
        jobs = [*_patched(*setup), *jobs]
    else:
        print("Install transformers to see `patch` too.")

    print(f"\n{'':30}{'stock ms':>10}{'singe ms':>10}{'relative error':>16}")
    errors = []
    for job in jobs:
        expected, result = job.stock().float(), job.singe().float()  # These compile the kernels.
        errors.append(float((result - expected).norm() / expected.norm()))
        times = "".join(f"{_median_ms(run):10.3f}" for run in (job.stock, job.singe))
        print(f"{job.title:30}{times}{errors[-1]:16.0e}", flush=True)
    if not all(error <= _MAX_ERROR_IN_EPS * torch.finfo(setup[1]).eps for error in errors):
        raise SystemExit("The results differ from stock's.")
