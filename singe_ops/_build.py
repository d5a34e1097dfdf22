"""Builds the native library with ninja and g++, for the torch that is running.

`setup.py` runs this file by path, so it imports nothing from the package.
"""

import hashlib
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import torch

# Autograd nodes are C++ objects, so a library fits one build of torch. Its name says which.
LIBRARY_NAME = f"libsinge-{torch.__version__}.so"

_RULES = """\
rule compile
  command = $cxx $flags $extra -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = $in
rule link
  command = $cxx -shared $in $libraries -o $out
"""


def build(sources: Path, folder: Path) -> Path:
    """Builds the C++ under `sources` in `folder`, and returns the library."""
    folder.mkdir(parents=True, exist_ok=True)
    _write_if_changed(folder / "kernel_headers.inc", _embedded_kernels(sources / "kernels"))
    _write_if_changed(folder / "build.ninja", _ninja_file(sources.resolve()))
    # pip puts ninja beside the interpreter, which need not be on the PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    subprocess.run(["ninja", "-j", jobs], cwd=folder, env=os.environ | {"PATH": path}, check=True)
    return folder / LIBRARY_NAME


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
        *("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
        *("-I.", f"-I{sources}", "-isystem", str(root / "include")),
        f"-DSINGE_CUDA_MAJOR={(torch.version.cuda or '0').split('.')[0]}",
        # Releases of torch differ on this, and a cast must agree with the one in use.
        f"-DSINGE_E4M3_SATURATES={int(overflowed.isfinite())}",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    libraries = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl"]
    lines = [
        f"cxx = {os.environ.get('CXX', 'g++')}",
        f"flags = {shlex.join(flags).replace('$', '$$')}",
        f"libraries = {shlex.join(libraries).replace('$', '$$')}",
        _RULES,
        # torch's headers take most of the time of any file that includes them, so parse them once.
        f"build torch.h.gch: compile {_escaped(sources / 'ops' / 'torch.h')}",
        "  extra = -x c++-header",
    ]
    objects = []
    for source in sorted(sources.glob("*/*.cpp")):
        objects.append(f"{source.parent.name}/{source.stem}.o")
        uses_torch = source.parent.name == "ops"
        lines.append(f"build {objects[-1]}: compile {_escaped(source)}")
        if uses_torch:
            lines[-1] += " | torch.h.gch"
            lines.append("  extra = -Winvalid-pch -include torch.h")
    lines.append(f"build {LIBRARY_NAME}: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"


def _escaped(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
