"""Fixtures that run one test on every way an op can be computed."""

import contextlib
import os
import tempfile

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile(
    "singe",
    derandomize=True,
    deadline=None,
    database=None,
    # Examples may share `device`, which keeps no state, and a new kernel is slow to compile.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.differing_executors,
    ],
)
hypothesis.settings.load_profile("singe")

MARKERS = {
    "cuda": "needs a GPU, and is skipped without one",
    "huge": "needs about 20 GB of GPU memory",
    "sanitize": "part of the short run under compute-sanitizer",
    "stress": "takes minutes, and runs only if -m names it",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.addinivalue_line("filterwarnings", "ignore:ComplexHalf support is experimental")
    # The tensors are small, and xdist already gives each core a process.
    torch.set_num_threads(1)
    if not hasattr(config, "workerinput"):  # workers inherit the variable
        cache = tempfile.TemporaryDirectory(prefix="singe-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["SINGE_CACHE_DIR"] = cache.name


def pytest_collection_modifyitems(config, items):
    if "stress" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("stress")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _sharing_the_gpu():
    yield
    if torch.cuda.memory_reserved() > 2 << 30:  # Other workers would run out of memory.
        torch.cuda.empty_cache()


@pytest.fixture(params=["portable", "emulator", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    """What computes the ops: ATen on the CPU, the kernels on the CPU, or the kernels on a GPU."""
    return request.param


@pytest.fixture
def device(backend):
    """The device whose tensors reach `backend`."""
    from tests.emulator import emulate  # it loads the library, which not every test needs

    with emulate() if backend == "emulator" else contextlib.nullcontext():
        yield torch.device("cuda", 0) if backend == "cuda" else torch.device("cpu")


@pytest.fixture
def fresh_compiler():
    """Keeps `torch.compile` from reusing a graph of another test, or of another build."""
    import torch._functorch.config
    import torch._inductor.config

    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    torch.compiler.reset()
