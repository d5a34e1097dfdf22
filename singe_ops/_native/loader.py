"""Loads a native library that fits the running torch, and builds one if there is none."""

import contextlib
import fcntl
import hashlib
import logging
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from singe_ops._native import build, cache

# They are about 1.5 MB each.
MOST_LIBRARIES = 16

_CANNOT_REBUILD = f"singe_ops must be rebuilt for torch {torch.__version__}, but"


def load(package: Path) -> Path:
    """Loads and returns the library in the folder `package`, or else one in the user's cache."""
    installed, sources = package / build.LIBRARY_NAME, _sources_of(package)
    with contextlib.suppress(OSError):
        _load_stamped(installed, build.sources_stamp(sources) if sources else "")
        return installed
    try:
        if not sources:
            raise build.BuildError(
                "its C++ sources are missing. In a clone of it, run:\n"
                "  pip install --force-reinstall --no-deps --no-build-isolation ."
            )
        return _load_from_cache(sources)
    except build.BuildError as error:
        raise ImportError(f"{_CANNOT_REBUILD} {error}") from None
    except OSError as error:
        raise ImportError(
            f"{_CANNOT_REBUILD} its cache cannot be used: {error}. Name a private folder with "
            '1 GB free, or for a temporary one run:\n  export SINGE_CACHE_DIR="$(mktemp -d)"'
        ) from None


def _load_stamped(library: Path, sources_stamp: str = "") -> None:
    """Raises OSError if the file is missing, cut short, stale, or for another torch or system."""
    # Checked first, since a library for another torch may well load, and crash later.
    if not library.read_bytes().endswith((sources_stamp + build.STAMP).encode()):
        raise OSError(f"{library} is for another torch, or from other sources")
    torch.ops.load_library(library)  # type: ignore[no-untyped-call]


def _sources_of(package: Path) -> Path | None:
    """A wheel has them in the package, and a checkout beside it."""
    places = (package / "csrc", package.parent / "csrc")
    return next((sources for sources in places if (sources / "tensor" / "torch.h").exists()), None)


def _load_from_cache(sources: Path) -> Path:
    folder = cache.private_folder("libraries")
    library = folder / f"libsinge-{torch.__version__}-{_key(sources)}{cache.SUFFIX}"
    if _reuse(library):
        return library
    with _turn_to_build(folder):
        if not _reuse(library):
            logging.getLogger("singe_ops").warning(
                "singe_ops: rebuilding for torch %s into %s, once. It takes a few minutes.",
                torch.__version__,
                folder,
            )
            _make_room(folder)
            _build_as(library, sources)
            _load_new(library)
    return library


def _key(sources: Path) -> str:
    """A digest of all that decides whether a library fits.

    The compiler is left out, so that a `CXX` which was set for the rebuild need not stay set.
    """
    torch_libraries = sorted(Path(torch.__file__).with_name("lib").glob("lib*.so"))
    facts = [
        build.STAMP,
        [path.stat().st_size for path in torch_libraries],  # even builds of one commit differ
        (platform.machine(), platform.libc_ver()),  # machines may share a home folder
        build.sources_stamp(sources),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _reuse(library: Path) -> bool:
    try:
        if not cache.is_private(library):
            return False
        _load_stamped(library)
    except OSError:
        return False
    with contextlib.suppress(OSError):  # a cache that is read-only still serves
        os.utime(library)
    return True


@contextlib.contextmanager
def _turn_to_build(folder: Path) -> Iterator[None]:
    """Waits for other builders. The system frees the lock of one that is killed."""
    with (folder / f"lock{cache.SUFFIX}").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough, if a thread has forked


def _make_room(folder: Path) -> None:
    """Removes what killed builders left, and the libraries used longest ago."""
    abandoned = folder.glob(f"build-*{cache.SUFFIX}")
    libraries = sorted(folder.glob(f"libsinge-*{cache.SUFFIX}"), key=os.path.getmtime)
    for entry in (*abandoned, *libraries[: 1 - MOST_LIBRARIES]):
        cache.remove(entry)


def _build_as(library: Path, sources: Path) -> None:
    # A new folder each time, since the compilers of a killed builder may still be running.
    with tempfile.TemporaryDirectory(
        prefix="build-", suffix=cache.SUFFIX, dir=library.parent, ignore_cleanup_errors=True
    ) as folder:
        built = build.build(sources, Path(folder), quiet=True)
        built.chmod(0o700)
        built.replace(library)


def _load_new(library: Path) -> None:
    try:
        _load_stamped(library)
    except OSError as error:
        cause = str(error.__cause__ or error)
        if "undefined symbol" in cause:
            cause = "it was compiled for another C++ ABI than torch's"
        raise build.BuildError(
            f"the result does not load: {cause}. To use the system's own compiler, run:\n"
            "  unset CXX CXXFLAGS"
        ) from None
