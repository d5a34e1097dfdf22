"""Loads the native library, which registers `torch.ops.singe`."""

from pathlib import Path
from typing import NamedTuple

import torch

from singe_ops._build import LIBRARY_NAME

LIBRARY = Path(__file__).with_name(LIBRARY_NAME)
if not LIBRARY.exists():
    raise ImportError(
        f"singe_ops was not built for torch {torch.__version__}. In its source folder, run: "
        "pip install --force-reinstall --no-deps --no-build-isolation ."
    )
torch.ops.load_library(LIBRARY)  # type: ignore[no-untyped-call]


class KernelCounts(NamedTuple):
    """How this process came by its kernels."""

    compiled: int
    loaded_from_disk: int


def kernel_counts() -> KernelCounts:
    return KernelCounts(*torch.ops._singe.kernel_counts())
