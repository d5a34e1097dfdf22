"""Chooses where a test runs, and how many of its cases each backend can afford.

The portable path costs nothing and takes every case. Each new kernel costs about 0.1 s of NVRTC or
0.3 s of g++, so those backends take a share.
"""

import random

import pytest


def backend_param(name, *values, id=None, marks=()):
    """A parameter set that starts with a backend."""
    needs = [pytest.mark.cuda] if name == "cuda" else []
    return pytest.param(name, *values, id=f"{name}-{id}" if id else name, marks=[*needs, *marks])


def on(*names):
    """Restricts the `backend` and `device` fixtures of a test."""
    return pytest.mark.parametrize("backend", [backend_param(name) for name in names])


on_kernels = on("emulator", "cuda")


def share(cases, backend, seed, **most):
    """Up to `most[backend]` of `cases`, or all of them if the backend is not named.

    The choice depends on `seed`, so that ops which use one engine cover its cases between them.
    """
    cases = list(cases)
    count = min(most.get(backend, len(cases)), len(cases))
    chosen = random.Random(seed).sample(range(len(cases)), len(cases))[:count]
    return [cases[index] for index in sorted(chosen)]
