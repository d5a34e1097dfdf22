"""The user's cache: where it is, which of its files are singe's, and whether to trust them.

`csrc/runtime/disk_cache.cpp` fills its folder `kernels`, and `loader` its folder `libraries`.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

# The cache is below the folder in the first of these variables that is set.
PLACES = {"SINGE_CACHE_DIR": "", "XDG_CACHE_HOME": "singe-ops", "HOME": ".cache/singe-ops"}
# The cache may share its folders with a user's own files, so singe's are marked.
SUFFIX = ".singe"

_FOLDERS = ("kernels", "libraries")


def root() -> Path | None:
    """The cache's folder, which need not exist yet, if the environment names one."""
    for variable, below in PLACES.items():
        if folder := os.environ.get(variable):
            return Path(folder, below).absolute()
    return None


def private_folder(name: str) -> Path:
    """Makes a folder of the cache. Raises OSError unless code can safely be loaded from it."""
    cache = root()
    if cache is None:
        raise FileNotFoundError(f"none of {', '.join(PLACES)} is set")
    folder = Path(os.path.realpath(cache / name))
    for step in (*reversed(folder.parents), folder):
        step.mkdir(mode=0o700, exist_ok=True)
    if not is_private(folder):
        raise PermissionError(f"others can write to {folder}")
    for parent in folder.parents:
        # Without the sticky bit, anyone could put another folder in this one's place.
        if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            raise PermissionError(f"others can write to {parent}")
    return folder


def is_private(path: Path) -> bool:
    """Whether only this user can write to it."""
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def size() -> int:
    """The bytes that singe has in the cache."""
    total = 0
    for entry in _entries():
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            total += sum(path.stat().st_size for path in (entry, *entry.rglob("*")))
    return total


def clear() -> None:
    """Removes what singe put in the cache, and nothing else."""
    for entry in _entries():
        remove(entry)


def remove(entry: Path) -> None:
    """Removes a file or the folder of a build, as other processes may be doing too."""
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink(missing_ok=True)


def _entries() -> Iterator[Path]:
    if cache := root():
        for name in _FOLDERS:
            yield from (cache / name).glob(f"*{SUFFIX}")
        yield from filter(_is_unmarked_kernel, (cache / "kernels").glob("*"))


def _is_unmarked_kernel(path: Path) -> bool:
    """Earlier releases named a kernel by a bare number."""
    if not (path.name.isdecimal() and path.is_file()):
        return False
    with path.open("rb") as file:
        return file.read(6) == b"NVRTC "
