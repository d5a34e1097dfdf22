"""Makes random calls of the same forms on several threads at once."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.stress.forms import Form
from tests.stress.runner import run

THREADS = 8
NAMES = (
    "concat-1",
    "pad_reflect-1",
    "permute-3",
    "where-1",
    "sum-3",
    "argmax-1",
    "rms_norm-1",
    "rope-1",
)
FORMS = [Form.named(name) for name in NAMES]


def run_on_threads(backend):
    """Threads go in pairs, so some want the same kernel at once, and some different ones."""
    start = threading.Barrier(THREADS)

    def work(thread):
        first = thread // 2 * 2
        calls = range(2 * thread, 2 * thread + 2)  # so that another thread's answer is a wrong one
        start.wait()
        with (
            torch.cuda.stream(torch.cuda.Stream())
            if backend == "cuda"
            else contextlib.nullcontext()
        ):
            for form in FORMS[first:] + FORMS[:first]:
                run(form, calls, backend)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
