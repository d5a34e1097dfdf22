"""Importing the package needs no GPU, and starts nothing heavy."""

import json

import pytest

from tests.support.processes import run_python

PROBE = """
    import json, sys
    import torch

    before = set(sys.modules)
    import singe_ops

    total = singe_ops.sum(singe_ops.concat([torch.ones(2), torch.ones(3)]))
    print(json.dumps({
        "total": total.item(),
        "modules": sorted(set(sys.modules) - before),
        "kernels": singe_ops._native.kernel_counts(),
    }))
"""


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    """What a process that sees no GPU reports after an import and two ops."""
    cache = tmp_path_factory.mktemp("cache")
    report = json.loads(run_python(PROBE, CUDA_VISIBLE_DEVICES="", SINGE_CACHE_DIR=cache))
    return report | {"cache": list(cache.iterdir())}


def test_ops_work_without_a_gpu(process):
    assert process["total"] == 5


def test_the_compiler_stack_is_not_imported(process):
    heavy = ("torch._dynamo", "torch._inductor", "sympy", "triton")
    assert [name for name in process["modules"] if name.startswith(heavy)] == []


def test_nothing_is_compiled_or_written(process):
    assert (process["kernels"], process["cache"]) == ([0, 0], [])


@pytest.mark.parametrize(
    ("module", "break_registration"),
    [
        (
            "torch._inductor.compile_fx",
            "sys.modules['singe_ops._torch.inductor.decomposition'] = None",
        ),
        ("torch.distributed.tensor", "del torch.library.register_torch_dispatch"),
    ],
    ids=["inductor", "dtensor"],
)
def test_a_failed_registration_warns_and_spares_the_import(module, break_registration):
    script = f"""
        import sys, warnings, torch, singe_ops

        {break_registration}
        with warnings.catch_warnings(record=True) as caught:
            import {module}
        print(sum("could not register with {module}" in str(each.message) for each in caught))
    """
    assert run_python(script) == "1"


@pytest.mark.cuda
def test_a_visible_gpu_is_left_alone():
    """A child can use CUDA only if its parent had not started the driver."""
    script = """
        import os, torch, singe_ops

        singe_ops.add(torch.ones(1), 1)
        if os.fork() == 0:
            print(singe_ops.add(torch.ones(1, device="cuda"), 1).item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script) == "2.0"
