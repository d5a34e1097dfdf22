"""The runtime keeps the CUDA driver's rules, on GPUs and drivers that no test machine has."""

import re
import subprocess

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.xdist_group("driver")  # so that one worker builds it

FOLDER = ROOT / "tests" / "driver"
SCENARIOS = re.findall(r"SCENARIO\((\w+)\),", (FOLDER / "scenarios.cpp").read_text())


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """It is linked to the mock, so that is the libcuda which the runtime finds loaded."""
    build = tmp_path_factory.mktemp("driver")
    runtime = [ROOT / "csrc" / "runtime" / name for name in ("driver.cpp", "kernel_cache.cpp")]
    sources = [*runtime, FOLDER / "scenarios.cpp"]
    # As one file, the standard headers are parsed once.
    (build / "all.cpp").write_text("".join(f'#include "{source}"\n' for source in sources))
    compiler = ["g++", "-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'csrc'}"]
    mock = [
        FOLDER / "mock.cpp",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        "libcuda.so.1",
    ]
    scenarios = ["all.cpp", "libcuda.so.1", "-pthread", "-ldl", "-o", "scenarios"]
    for arguments in (mock, scenarios):
        subprocess.run([*compiler, *arguments], cwd=build, check=True)
    return build / "scenarios"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(program, scenario):
    environment = {"LD_LIBRARY_PATH": str(program.parent)}
    done = subprocess.run([program, scenario], env=environment, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
