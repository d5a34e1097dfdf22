"""Checks and times one workload's backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch._functorch.config

from benchmarks.backward.passes import BackwardPass, bytes_moved, run_forward
from benchmarks.harness import timing
from benchmarks.harness.case import Accuracy, Case, Function
from benchmarks.harness.check import check_relative_errors, seed_of, tolerance, widened
from benchmarks.harness.contenders import CHECKED, CONTENDERS
from benchmarks.harness.profiling import Kernel, kernels_of
from benchmarks.harness.result import FLOOR, SINGE, Result
from benchmarks.harness.workloads import WORKLOADS


@dataclass
class BackwardResult(Result):
    """A contender whose gradients are all views takes no device time. If eager's are, no floor."""

    kernels: list[Kernel] = field(default_factory=list)


def run_once(workload: str, contender: str) -> None:
    """A job for `inductor.warm_cache`."""
    run_case(WORKLOADS[workload].case, contender)


def run_case(case: Case, contender: str) -> None:
    run_forward(case, _function(contender, case), case.random_args()).run()


def measure(name: str, case: Case, peers: Sequence[str]) -> BackwardResult:
    """Failure is part of the result."""
    result = BackwardResult(name, str(case), nbytes=0)
    # A backward pass runs on the stream of its forward pass, which must be the one captured.
    with result.recording_errors(), timing.on_capture_stream():
        result.nbytes = bytes_moved(case)
        if result.nbytes:
            result.device_us[FLOOR] = timing.floor_time(result.nbytes)
        for contender in (SINGE, *peers):
            function = _function(contender, case)
            if contender in CHECKED:
                check_gradients(function, case)
            result.device_us[contender] = _device_time(function, case)
    return result


def profile(result: BackwardResult, case: Case) -> None:
    with result.recording_errors():
        backward = run_forward(case, case.op.singe, case.random_args())
        result.kernels = kernels_of(backward.run)


def check_gradients(function: Function, case: Case, device: str = "cuda") -> None:
    """Compares norms, since rounding can tip single elements over a kink such as a clamp's."""
    seed = seed_of(case)
    args = case.random_args(device, seed)
    results = run_forward(case, function, args, seed).run()
    exact = run_forward(case, case.op.eager, widened(args), seed).run()
    references = [wide.to(result.dtype) for wide, result in zip(exact, results, strict=True)]
    limit = max(tolerance(result.dtype, Accuracy.ROUNDED_EACH_STEP) for result in results)
    check_relative_errors(results, references, limit)


def _function(contender: str, case: Case) -> Function:
    # A compiled backward pass that may write over what it saved can run only once.
    torch._functorch.config.donated_buffer = False
    return CONTENDERS[contender](case.op)


def _device_time(function: Function, case: Case) -> float:
    passes = [run_forward(case, function, args) for args in timing.input_sets(case)]
    if not passes[0].computed_gradients():
        return 0.0
    return timing.device_time(BackwardPass.run, [(each,) for each in passes])
