"""Checks and times one row."""

import copy
import dataclasses
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

import singe_ops
from benchmarks.generate.models import bytes_of_a_step, stock_and_patched, without_cudnn
from benchmarks.generate.rows import MAX_FIRST_CALL_MS, Row
from benchmarks.harness.profiling import kernels_of
from benchmarks.harness.result import SINGE, Fallible
from benchmarks.harness.targets import Verdict, at_least, at_most
from benchmarks.harness.timing import floor_time

PEERS: dict[str, dict[str, Any]] = {"stock": {}, "compiled": {"cache_implementation": "static"}}

# Many layers of bfloat16 rounding part two right answers by a few percent.
_MAX_RELATIVE_ERROR = 0.1
_CHECKED_TOKENS = 6
_ROUNDS = 3
_FLOOR_BYTES = 2**30
_MAX_KERNEL_NAME = 110

_new_lengths = itertools.count(1)


@dataclass
class RowResult(Fallible):
    name: str
    ms: dict[str, float] = field(default_factory=dict)
    floor_ms: float | None = None
    relative_error: float | None = None
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def speed(self) -> float | None:
        return self.floor_ms / self.ms[SINGE] if self.floor_ms and SINGE in self.ms else None


def measure(row: Row, device: str, peers: Sequence[str]) -> RowResult:
    result = RowResult(row.name)
    with result.recording_errors():
        if row.timed == "first call":
            _measure_first_calls(row, device, result)
        else:
            _measure_later_calls(row, device, peers, result)
    return result


def profile(row: Row) -> str:
    """The kernels of a step: those that a long request has more of than a short one."""
    _, model = stock_and_patched(row.model, "cuda")
    short_row = dataclasses.replace(row, new_tokens=2)
    runs = [functools.partial(model.generate, **each.request(model)) for each in (short_row, row)]
    runs[1]()
    short, long = ({kernel.name: kernel for kernel in kernels_of(run)} for run in runs)
    steps = row.new_tokens - short_row.new_tokens
    kernels = []
    for name, kernel in long.items():
        us, launches = (short[name].us, short[name].launches) if name in short else (0, 0)
        if kernel.launches > launches:
            kernels.append(((kernel.us - us) / steps, (kernel.launches - launches) / steps, name))
    total_us, total_launches = (sum(column) for column in list(zip(*kernels, strict=True))[:2])
    lines = [f"{row.name}: {total_us:.0f} us in {total_launches:.0f} launches"]
    for us, launches, name in sorted(kernels, reverse=True):
        each = f"{launches:5.1f} x {us / launches:7.2f} us"
        lines.append(f"{us:9.1f} us = {each}  {name[:_MAX_KERNEL_NAME]}")
    return "\n".join(lines)


def _measure_later_calls(row: Row, device: str, peers: Sequence[str], result: RowResult) -> None:
    stock, patched = stock_and_patched(row.model, device)
    result.relative_error, limit = _relative_errors(row, stock, patched)
    result.ms[SINGE] = _median_ms(row, patched)
    if device == "cuda":
        nbytes = bytes_of_a_step(stock, row.batch, row.length + row.new_tokens // 2)
        steps = row.new_tokens if row.timed == "request" else 1
        result.floor_ms = steps * nbytes * _floor_ms_per_byte()
        if row.min_speed:
            speed = result.floor_ms / result.ms[SINGE]
            result.verdicts.append(at_least("speed", speed, row.min_speed))
    (loop,) = singe_ops.patch(patched).generate.values()
    if not result.relative_error <= limit:
        result.error = f"its logits are off by {result.relative_error:.2g}, and not {limit:.2g}"
    elif device == "cuda" and "because" in loop:
        result.error = f"it took {loop}"
    for peer in dict.fromkeys(["stock", *peers] if row.min_speedup else peers):
        with without_cudnn():
            result.ms[peer] = _median_ms(row, stock, **PEERS[peer])
    if device == "cuda" and row.min_speedup:
        speedup = result.ms["stock"] / result.ms[SINGE]
        result.verdicts.append(at_least("times stock", speedup, row.min_speedup))


def _relative_errors(row: Row, stock: Any, patched: Any) -> tuple[float, float]:
    """Of the logits of some steps against one stock pass over the same tokens, and its limit.

    Random weights may amplify rounding, as where a router's choice tips. Then both are held against
    float32, and the patched model may be at most twice as far from that as stock.
    """
    request = dataclasses.replace(row, new_tokens=_CHECKED_TOKENS).request(patched)
    output = patched.generate(**request, return_dict_in_generate=True, output_logits=True)
    mask = torch.nn.functional.pad(request["attention_mask"], (0, _CHECKED_TOKENS - 1), value=1)

    def logits_of(model: Any) -> Any:
        with torch.no_grad(), without_cudnn():
            return model(
                output.sequences[:, :-1],
                attention_mask=mask,
                position_ids=(mask.cumsum(-1) - 1).clamp(min=0),
                logits_to_keep=_CHECKED_TOKENS,
                use_cache=False,
            ).logits.float()

    def distance(logits: Any, reference: Any) -> float:
        return float((logits - reference).norm() / reference.norm())

    ours, theirs = torch.stack(output.logits, 1), logits_of(stock)
    if distance(ours, theirs) <= _MAX_RELATIVE_ERROR:
        return distance(ours, theirs), _MAX_RELATIVE_ERROR
    exact = logits_of(copy.deepcopy(stock).float())
    return distance(ours, exact), max(2 * distance(theirs, exact), _MAX_RELATIVE_ERROR)


def _median_ms(row: Row, model: Any, **options: Any) -> float:
    """After one request to warm up."""
    clock = _request_ms if row.timed == "request" else _token_ms
    return statistics.median([clock(row, model, **options) for _ in range(1 + _ROUNDS)][1:])


class _Stopwatch:
    """A streamer that notes when the prompt and each token reach the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _token_ms(row: Row, model: Any, **options: Any) -> float:
    stopwatch = _Stopwatch()
    model.generate(**row.request(model), **options, streamer=stopwatch)
    times = stopwatch.times[2:]  # The prompt and the first token belong to the prefill.
    return (times[-1] - times[0]) * 1e3 / (len(times) - 1)


def _request_ms(row: Row, model: Any, **options: Any) -> float:
    """The prompt's length is new to the process."""
    request = dataclasses.replace(row, length=row.length + next(_new_lengths)).request(model)
    request["input_ids"].cpu()  # It waits for the GPU.
    start = time.perf_counter()
    model.generate(**request, **options).cpu()
    return (time.perf_counter() - start) * 1e3


def _measure_first_calls(row: Row, device: str, result: RowResult) -> None:
    """In two new processes, of which the second finds the kernels of the first on disk."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, SINGE_CACHE_DIR=cache):
        for state, limit in MAX_FIRST_CALL_MS.items():
            with ProcessPoolExecutor(1, spawn) as process:
                result.ms[state] = process.submit(_extra_ms_of_first_call, row, device).result()
            result.verdicts.append(at_most(f"{state} ms", result.ms[state], limit))


def _extra_ms_of_first_call(row: Row, device: str) -> float:
    _, model = stock_and_patched(row.model, device)
    first, *later = (_request_ms(row, model) for _ in range(1 + _ROUNDS))
    return first - statistics.median(later)


@functools.cache
def _floor_ms_per_byte() -> float:
    return floor_time(_FLOOR_BYTES) / 1e3 / _FLOOR_BYTES
