"""Reports on the installation, and checks that its ops give torch's answers."""

import importlib.metadata
import platform
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import singe_ops
from singe_ops import _native
from singe_ops._native import cache

Check = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]

# A call of singe's and the same in torch, for each of the general strategies.
CHECKS: dict[str, Check] = {
    "concat": (lambda x: singe_ops.concat([x, x], 1), lambda x: torch.cat([x, x], 1)),
    "add": (lambda x: singe_ops.add(x, x[0]), lambda x: x + x[0]),
    "transpose": (singe_ops.transpose, lambda x: x.T),
    "sum": (lambda x: singe_ops.sum(x, 0), lambda x: x.sum(0)),
    "rms_norm": (
        lambda x: singe_ops.rms_norm(x, x[0], 1e-6),
        lambda x: torch.rms_norm(x, x.shape[1:], x[0], 1e-6),
    ),
}


def main() -> None:
    """Prints the report, and exits with an error if the self-test fails."""
    folder = cache.root()
    _row("singe-ops", _version())
    _row("library", _native.LIBRARY)
    _row("torch", torch.__version__)
    _row("Python", platform.python_version())
    _row("CUDA", torch.version.cuda or "none")
    for gpu in _gpus() if torch.cuda.is_available() else ["none"]:
        _row("GPU", gpu)
    _row("NVRTC", _nvrtc())
    _row("cache", f"{folder}, {cache.size() / 2**20:.1f} MiB" if folder else "none")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    failures = list(_failures(device))
    _row("self-test", f"{'FAILED' if failures else 'passed'} on {device}")
    if failures:
        raise SystemExit("\n".join(failures))


def _row(label: str, value: object) -> None:
    print(f"{label:11}{value}", flush=True)


def _version() -> str:
    try:
        return importlib.metadata.version("singe-ops")
    except importlib.metadata.PackageNotFoundError:
        return "a checkout that is not installed"


def _gpus() -> list[str]:
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{card.name}, sm_{card.major}{card.minor}" for card in cards]


def _nvrtc() -> str:
    try:
        return str(torch.ops._singe.describe_nvrtc())
    except RuntimeError as error:
        return f"none: {error}"


def _failures(device: str) -> Iterator[str]:
    # Small integers, whose sums are exact in any order.
    x = torch.randint(-8, 9, (300, 200), generator=torch.Generator().manual_seed(0)).float()
    for name, (ours, torchs) in CHECKS.items():
        try:
            result, expected = ours(x.to(device)).cpu(), torchs(x)
            if result.shape != expected.shape or not torch.allclose(result, expected):
                yield f"{name}: the result differs from torch's"
            if torch.version.cuda and device == "cpu":  # no kernel ran, but one can be compiled
                singe_ops.plan(ours, x).compile()
        except RuntimeError as error:
            yield f"{name}: {error}"
