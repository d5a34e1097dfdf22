"""Loads the native library, which registers `torch.ops.singe`."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from singe_ops._native import cache, loader


def nvrtc_candidates() -> list[str]:
    """Where the NVRTC of torch's CUDA may be: in torch, in NVIDIA's wheel, or with the system."""
    if not torch.version.cuda:
        return []
    major = torch.version.cuda.partition(".")[0]
    name = f"libnvrtc.so.{major}"
    wheel = Path("nvidia", "cuda_nvrtc" if major == "12" else f"cu{major}")
    packages = [Path(torch.__file__).parent, *(Path(entry, wheel) for entry in sys.path)]
    files = (os.path.abspath(package / "lib" / name) for package in packages)
    return [*filter(os.path.exists, files), name]


LIBRARY = loader.load(Path(__file__).parents[1])
torch.ops._singe.set_cache_places(cache.PLACES)
torch.ops._singe.set_nvrtc_candidates(nvrtc_candidates())


class KernelCounts(NamedTuple):
    """How this process came by its kernels."""

    compiled: int
    loaded_from_disk: int


def kernel_counts() -> KernelCounts:
    return KernelCounts(*torch.ops._singe.kernel_counts())
