"""Builds the native library with ninja and g++, for the torch that is running.

`setup.py` runs this file by path, so it imports nothing from the package.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

# Autograd nodes are C++ objects, so a library fits one build of torch. Its name says which.
LIBRARY_NAME = f"libsinge-{torch.__version__}.so"
# Two builds of torch can share a version, so the file ends with a fuller account. It holds nothing
# of Python's version, on which the library does not depend.
STAMP = (
    f"built for torch {torch.__version__}, commit {torch.version.git_version}, "
    f"CUDA {torch.version.cuda}, debug {torch.version.debug}\n"
)

_WITHOUT_TORCH = ("support", "program", "plan", "runtime")
_OLDEST_GCC = 12
_INSTALL_GCC = f"sudo apt install g++-{_OLDEST_GCC} && export CXX=g++-{_OLDEST_GCC}"

_RULES = """\
rule compile
  command = $cxx $flags $extra -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = $in
rule link
  command = $cxx -shared $in $libraries -o $out && cat stamp >> $out
"""


class BuildError(Exception):
    """Says what stopped a build, and what to run."""


def build(sources: Path, folder: Path, *, quiet: bool = False) -> Path:
    """Builds the C++ under `sources` in `folder`, and returns the library."""
    folder.mkdir(parents=True, exist_ok=True)
    _write_if_changed(folder / "stamp", sources_stamp(sources) + STAMP)
    _write_if_changed(folder / "kernel_headers.inc", _embedded_kernels(sources / "kernels"))
    _write_if_changed(folder / "build.ninja", _ninja_file(sources.resolve()))
    # pip puts ninja beside the interpreter, which need not be on the PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    if not shutil.which("ninja", path=path):
        python = shlex.quote(sys.executable)
        raise BuildError(f"ninja is not installed. Run:\n  {python} -m pip install ninja")
    environment = os.environ | {"PATH": path}
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    ninja = subprocess.run(
        ["ninja", "-j", jobs], cwd=folder, env=environment, capture_output=quiet, check=False
    )
    if ninja.returncode:
        output = (ninja.stdout + ninja.stderr).decode(errors="replace") if quiet else ""
        raise BuildError(_explain_failure(output, environment))
    return folder / LIBRARY_NAME


def sources_stamp(sources: Path) -> str:
    """Says what a library was built from. It stands before `STAMP` at the end of the file."""
    files = sorted(path for suffix in ("h", "cpp", "cuh") for path in sources.glob(f"*/*.{suffix}"))
    contents = [(path.relative_to(sources).as_posix(), path.read_bytes()) for path in files]
    digest = hashlib.sha256(repr((contents, Path(__file__).read_bytes())).encode())
    return f"built from sources {digest.hexdigest()}\n"


def _compiler() -> str:
    return os.environ.get("CXX") or "g++"


def _explain_failure(output: str, environment: dict[str, str]) -> str:
    """The compiler is questioned only now, so that any which can do the job is allowed to."""
    probe = subprocess.run(
        f"{_compiler()} -dumpversion", shell=True, env=environment, capture_output=True, text=True
    )
    major = probe.stdout.strip().partition(".")[0]
    if not major.isdecimal():
        problem = f"there is no compiler {_compiler()}"
    elif int(major) < _OLDEST_GCC:
        problem = f"{_compiler()} is version {major}"
    else:
        # ninja reports its progress before the first failure, and may go on after it.
        failure = "\n".join(output[max(output.find("FAILED:"), 0) :].splitlines()[:30])
        return (
            f"the compiler failed.\n{failure}\n"
            "If it ran out of disk, free 1 GB. If it ran out of memory, run:\n  export MAX_JOBS=1"
        )
    return (
        f"{problem}, and it takes g++ {_OLDEST_GCC} or later. "
        f"On Debian or Ubuntu, run:\n  {_INSTALL_GCC}"
    )


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def _embedded_kernels(folder: Path) -> str:
    headers = sorted(folder.glob("*.cuh"))
    rows = "".join(f'{{"{path.name}", R"cuh({path.read_text()})cuh"}},\n' for path in headers)
    digest = hashlib.sha256(rows.encode()).hexdigest()
    return f'constexpr char kDigest[] = "{digest}";\nconstexpr Header kHeaders[] = {{\n{rows}}};\n'


def _ninja_file(sources: Path) -> str:
    root = Path(torch.__file__).parent
    overflowed = torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float()
    flags = [
        *("-std=c++20", "-O2", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-Wall", "-Wextra"),
        *("-I.", f"-I{sources}", "-isystem", str(root / "include")),
        f"-DSINGE_CUDA_MAJOR={(torch.version.cuda or '0').split('.')[0]}",
        # Releases of torch differ on this, and a cast must agree with the one in use.
        f"-DSINGE_E4M3_SATURATES={int(overflowed.isfinite())}",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    libraries = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl"]
    lines = [
        f"cxx = {_compiler()}",
        f"flags = {shlex.join(flags).replace('$', '$$')}",
        f"libraries = {shlex.join(libraries).replace('$', '$$')}",
        _RULES,
        # torch's headers take most of the time of any file that includes them, so parse them once.
        f"build torch.h.gch: compile {_escaped(sources / 'tensor' / 'torch.h')}",
        "  extra = -x c++-header",
    ]
    objects = []
    for source in sorted(sources.glob("*/*.cpp")):
        objects.append(f"{source.parent.name}/{source.stem}.o")
        uses_torch = source.parent.name not in _WITHOUT_TORCH
        lines.append(f"build {objects[-1]}: compile {_escaped(source)}")
        if uses_torch:
            lines[-1] += " | torch.h.gch"
            lines.append("  extra = -Winvalid-pch -include torch.h")
    lines.append(f"build {LIBRARY_NAME}: link {' '.join(objects)} | stamp")
    return "\n".join(lines) + "\n"


def _escaped(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
