"""Times the first call of each workload, with an empty kernel cache and then from the disk cache.

Each of the two is one fresh process, which runs this module and prints its figures as JSON.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.harness import ops
from benchmarks.harness.case import Case, meta
from benchmarks.harness.result import COLD, FROM_DISK, Result
from benchmarks.harness.workloads import WORKLOADS
from singe_ops import _native

# A process's first kernel also pays for loading NVRTC and the driver's entry points. This case,
# whose kernel no workload shares, takes that cost, and is reported apart.
_OPENER_NAME = "first kernel of a process"
_OPENER = ops.MASKED_FILL.on(meta(torch.int16, 4096), meta(torch.bool, 4096), 0)

# One block for each of the allocator's two pools, larger than any output that comes from it.
_WARM_BLOCK_BYTES = (1 << 20, 1 << 30)


def add_first_use(results: Sequence[Result]) -> Result:
    """Fills in the workloads' `first_use_ms`, and returns that of a process's first kernel."""
    opener = Result(_OPENER_NAME, str(_OPENER), _OPENER.nbytes)
    names = [result.name for result in results if result.error is None]
    with opener.recording_errors(), tempfile.TemporaryDirectory() as cache_dir:
        for state in (COLD, FROM_DISK):
            times = _run_process(state, names, cache_dir)
            if _OPENER_NAME not in times:
                raise RuntimeError(f"the {state} process did not get its first kernel that way")
            for result in (opener, *results):
                if result.name in times:
                    result.first_use_ms[state] = times[result.name]
    return opener


def _run_process(state: str, names: Sequence[str], cache_dir: str) -> dict[str, float]:
    process = subprocess.run(
        [sys.executable, "-m", __name__, state, *names],
        # NVRTC and the driver keep a cache of their own, which would make a cold compile warm.
        env={**os.environ, "SINGE_CACHE_DIR": cache_dir, "CUDA_CACHE_DISABLE": "1"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if process.returncode != 0:
        raise RuntimeError(f"the {state} process ended with status {process.returncode}")
    times: dict[str, float] = json.loads(process.stdout.splitlines()[-1])
    return times


def _first_call_ms(case: Case, state: str) -> float | None:
    """The time for each kernel that the call compiled or loaded, or None if there was none."""
    function, args = case.op.singe, case.random_args()
    for nbytes in _WARM_BLOCK_BYTES:
        torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()

    before = _kernel_count(state)
    start = time.perf_counter()
    function(*args)
    elapsed_ms = (time.perf_counter() - start) * 1e3
    kernels = _kernel_count(state) - before
    return elapsed_ms / kernels if kernels else None


def _kernel_count(state: str) -> int:
    counts = _native.kernel_counts()
    return counts.compiled if state == COLD else counts.loaded_from_disk


def _main(state: str, *names: str) -> None:
    cases = {_OPENER_NAME: _OPENER} | {name: WORKLOADS[name].case for name in names}
    times = {name: _first_call_ms(case, state) for name, case in cases.items()}
    print(json.dumps({name: ms for name, ms in times.items() if ms is not None}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
