"""A grouped-query attention layer on singe's ops, compared with the same layer on torch's."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

import singe_ops

_TIMED_RUNS = 5


@dataclass(frozen=True)
class Setup:
    title: str
    device: str
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    batch: int
    prompt_tokens: int
    decode_steps: int

    @property
    def hidden(self) -> int:
        return self.heads * self.head_dim


_LLAMA_3_8B = Setup(
    "An attention layer of Llama-3-8B's shape",
    "cuda",
    torch.bfloat16,
    heads=32,
    kv_heads=8,
    head_dim=128,
    batch=8,
    prompt_tokens=1024,
    decode_steps=32,
)
_SMALL = Setup(
    "No GPU found, so this is a small attention layer, and singe runs its portable ATen path",
    "cpu",
    torch.float32,
    heads=8,
    kv_heads=2,
    head_dim=16,
    batch=2,
    prompt_tokens=32,
    decode_steps=8,
)


class Ops(NamedTuple):
    """The three ops in which the two layers differ."""

    concat: Callable[[list[Tensor], int], Tensor]
    repeat_kv: Callable[[Tensor, int], Tensor]
    masked_fill: Callable[[Tensor, Tensor, float], Tensor]


def _torch_repeat_kv(x: Tensor, n_rep: int) -> Tensor:
    return x.unsqueeze(2).expand(-1, -1, n_rep, -1, -1).flatten(1, 2)


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor


class Attention(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.head_dim = setup.head_dim
        self.n_rep = setup.heads // setup.kv_heads
        kv_width = setup.kv_heads * setup.head_dim
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(setup.hidden, width, bias=False, device=setup.device, dtype=setup.dtype)
            for width in (setup.hidden, kv_width, kv_width, setup.hidden)
        )

    def forward(self, ops: Ops, x: Tensor, mask: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """Attends from the new tokens `x` to them and the cached ones, except where `mask`."""
        q = self._split_heads(self.q_proj(x)) * self.head_dim**-0.5
        keys = ops.concat([cache.keys, self._split_heads(self.k_proj(x))], 2)
        values = ops.concat([cache.values, self._split_heads(self.v_proj(x))], 2)

        scores = q @ ops.repeat_kv(keys, self.n_rep).mT
        # Not -inf, which would turn the rows of padding tokens, wholly masked, into NaN.
        scores = ops.masked_fill(scores, mask, torch.finfo(scores.dtype).min)
        mixed = scores.softmax(-1) @ ops.repeat_kv(values, self.n_rep)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), Cache(keys, values)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], -1, self.head_dim).transpose(1, 2)


class Step(NamedTuple):
    x: Tensor
    mask: Tensor


class Run(NamedTuple):
    output: Tensor
    prefill_ms: float
    decode_step_ms: float


Layer = Callable[[Ops, Tensor, Tensor, Cache], tuple[Tensor, Cache]]


def _make_steps(setup: Setup) -> list[Step]:
    """A batch of prompts, padded on the left to one length, and then one token at a time."""
    padding = torch.randint(setup.prompt_tokens // 2, (setup.batch, 1, 1, 1), device=setup.device)
    steps = []
    length = 0
    for tokens in [setup.prompt_tokens] + [1] * setup.decode_steps:
        length += tokens
        key_position = torch.arange(length, device=setup.device)
        query_position = key_position[-tokens:, None]
        x = torch.randn(setup.batch, tokens, setup.hidden, device=setup.device, dtype=setup.dtype)
        steps.append(Step(x, (key_position < padding) | (key_position > query_position)))
    return steps


def _now_ms(setup: Setup) -> float:
    if setup.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def _generate(setup: Setup, layer: Layer, ops: Ops, steps: list[Step]) -> Run:
    prefill, *decode = steps
    empty = (setup.batch, setup.kv_heads, 0, setup.head_dim)
    cache = Cache(prefill.x.new_empty(empty), prefill.x.new_empty(empty))

    start = _now_ms(setup)
    output, cache = layer(ops, prefill.x, prefill.mask, cache)
    # Inductor drops an empty input from a concat, and returns the other in its own layout.
    # Decoding from that would cost one more compilation.
    cache = Cache(cache.keys.contiguous(), cache.values.contiguous())
    prefilled = _now_ms(setup)
    outputs = [output]
    for step in decode:
        output, cache = layer(ops, step.x, step.mask, cache)
        outputs.append(output)
    decoded = _now_ms(setup)
    return Run(torch.cat(outputs, 1), prefilled - start, (decoded - prefilled) / len(decode))


def _median_run(setup: Setup, layer: Layer, ops: Ops, steps: list[Step]) -> Run:
    first = _generate(setup, layer, ops, steps)  # Compiles, so its times do not count.
    runs = [_generate(setup, layer, ops, steps) for _ in range(_TIMED_RUNS)]
    return Run(
        first.output,
        statistics.median(run.prefill_ms for run in runs),
        statistics.median(run.decode_step_ms for run in runs),
    )


def _compile(layer: Attention) -> Layer:
    # A fresh start makes two graphs: the prefill's, and one for decoding at any cache length.
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True)


def _compare(output: Tensor, expected: Tensor, *, exact: bool) -> tuple[bool, str]:
    if torch.equal(output, expected):
        return True, "identical"
    # Inductor fuses and reorders the softmax's arithmetic, which moves the last bits.
    error = float((output - expected).float().norm() / expected.float().norm())
    agrees = not exact and error <= max(2 * torch.finfo(output.dtype).eps, 1e-5)
    return agrees, f"{'equal up to rounding' if agrees else 'DIFFERENT'} (error {error:.0e})"


@torch.no_grad()
def main() -> None:
    """Prints the timings, and exits with an error if a result is not plain torch's."""
    setup = _LLAMA_3_8B if torch.cuda.is_available() else _SMALL
    where = torch.cuda.get_device_name() if setup.device == "cuda" else "the CPU"
    print(
        f"{setup.title}.\n"
        f"{setup.heads} query heads share {setup.kv_heads} key-value heads of {setup.head_dim}, "
        f"in {str(setup.dtype).removeprefix('torch.')} on {where}.\n"
        f"{setup.batch} padded prompts of {setup.prompt_tokens} tokens, "
        f"then {setup.decode_steps} decode steps. The compiled rows take a while to appear.\n\n"
        f"{'':18}{'prefill ms':>12}{'decode ms a step':>18}   output, against eager torch's",
        flush=True,
    )
    torch.manual_seed(0)
    layer, steps = Attention(setup), _make_steps(setup)
    libraries = {
        "torch": Ops(torch.cat, _torch_repeat_kv, torch.masked_fill),
        "singe": Ops(singe_ops.concat, singe_ops.repeat_kv, singe_ops.masked_fill),
    }
    expected = _generate(setup, layer, libraries["torch"], steps).output

    all_agree = True
    for mode in ("eager", "compiled"):
        for library, ops in libraries.items():
            run = _median_run(setup, layer if mode == "eager" else _compile(layer), ops, steps)
            agrees, verdict = _compare(run.output, expected, exact=mode == "eager")
            all_agree &= agrees
            label = f"{library}, {mode}"
            print(
                f"{label:18}{run.prefill_ms:12.3f}{run.decode_step_ms:18.3f}   {verdict}",
                flush=True,
            )
    if not all_agree:
        raise SystemExit("The results differ from plain torch's.")
