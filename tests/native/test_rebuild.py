"""A library that does not fit torch is rebuilt once, or else the user is told what to run.

The sources here are a stand-in of one line, so that a build takes a moment.
"""

import ctypes
import multiprocessing
import os
import shutil
import stat
import sys
import time

import pytest
import torch

from singe_ops._native import build, loader

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

FORK = multiprocessing.get_context("fork")


def write_source(package, body):
    source = f'int elsewhere(); extern "C" [[gnu::visibility("default")]] int answer() {{{body}}}'
    (package / "csrc/runtime/answer.cpp").write_text(source)


def answer(library):
    return ctypes.CDLL(library).answer()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An installed package with sources and no library."""
    monkeypatch.setenv("SINGE_CACHE_DIR", str(tmp_path / "cache"))
    package = tmp_path / "a folder" / "singe_ops"
    for folder in ("tensor", "runtime"):
        (package / "csrc" / folder).mkdir(parents=True)
    (package / "csrc/tensor/torch.h").touch()
    write_source(package, "return 42;")
    return package


@pytest.fixture
def libraries(tmp_path):
    return tmp_path / "cache" / "libraries"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the compiler."""

    def use(script):
        path = tmp_path / "compiler"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o700)
        monkeypatch.setenv("CXX", str(path))

    return use


def install_library(package):
    return shutil.copy(build.build(package / "csrc", package.parent / "build"), package)


def refusal(package):
    with pytest.raises(ImportError) as raised:
        loader.load(package)
    assert raised.value.__suppress_context__
    return str(raised.value)


def in_new_process(package):
    """Loads in another process, since this one would keep the file that it first saw."""
    process = FORK.Process(target=loader.load, args=(package,))
    process.start()
    return process


@pytest.mark.parametrize(
    "change", [lambda sources: (sources / "tensor/torch.h~").touch(), shutil.rmtree]
)
def test_a_library_that_fits_is_used(change, package, libraries):
    install_library(package)
    change(package / "csrc")
    assert answer(loader.load(package)) == 42
    assert not libraries.parent.exists()


def test_a_library_from_other_sources_is_rebuilt(package):
    install_library(package)
    write_source(package, "return 7;")
    assert answer(loader.load(package)) == 7


def test_a_rebuild_says_so_in_one_line_and_happens_once(package, libraries, caplog, capfd):
    library = loader.load(package)
    assert loader.load(package) == library
    assert (library.parent, answer(library)) == (libraries, 42)
    (line,) = caplog.text.splitlines()
    assert f"rebuilding for torch {torch.__version__} into {libraries}" in line
    assert capfd.readouterr() == ("", "")


def test_a_checkout_has_its_sources_beside_the_package(package):
    shutil.move(package / "csrc", package.parent)
    assert answer(loader.load(package)) == 42


def test_a_library_for_another_build_of_this_version_is_not_loaded(package, libraries, monkeypatch):
    with monkeypatch.context() as other:
        other.setattr(build, "STAMP", build.STAMP.replace("commit ", "commit 0"))
        install_library(package)
    assert loader.load(package).parent == libraries


def test_a_library_that_lacks_a_symbol_is_rebuilt(package):
    write_source(package, "return elsewhere();")
    install_library(package)
    write_source(package, "return 7;")
    assert answer(loader.load(package)) == 7


def test_other_sources_or_another_torch_get_their_own_library(package, tmp_path, monkeypatch):
    first = loader.load(package)
    write_source(package, "return 7;")
    second = loader.load(package)
    assert (answer(first), answer(second)) == (42, 7)

    keys = {loader._key(package / "csrc")}
    monkeypatch.setattr(build, "STAMP", "another commit")
    keys.add(loader._key(package / "csrc"))
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "other binaries"))
    keys.add(loader._key(package / "csrc"))
    assert len(keys) == 3


@pytest.mark.parametrize(
    "spoil",
    [lambda path: os.truncate(path, 1000), lambda path: path.chmod(0o777)],
    ids=["cut_short", "writable_by_others"],
)
def test_a_spoiled_library_is_replaced(spoil, package, libraries, caplog):
    in_new_process(package).join()
    (library,) = libraries.glob("libsinge-*")
    spoil(library)
    assert answer(loader.load(package)) == 42
    assert "rebuilding" in caplog.text


def test_8_processes_build_once(package, compiler, tmp_path):
    compiler(f'echo "$@" >> {tmp_path}/calls; sleep 0.2; exec g++ "$@"')
    processes = [in_new_process(package) for _ in range(8)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert (tmp_path / "calls").read_text().count("answer.cpp") == 1


def test_a_killed_builder_holds_up_nobody_and_is_cleared_away(
    package, libraries, compiler, tmp_path, monkeypatch
):
    stalled = tmp_path / "stalled"
    compiler(f"touch {stalled}; while [ -e {stalled} ]; do sleep 0.05; done; exit 1")
    builder = in_new_process(package)
    while builder.is_alive() and not stalled.exists():
        time.sleep(0.01)
    builder.kill()
    builder.join()
    try:  # its ninja and compiler are still running
        assert list(libraries.glob("build-*"))
        monkeypatch.delenv("CXX")
        assert answer(loader.load(package)) == 42
        assert not list(libraries.glob("build-*"))
    finally:
        stalled.unlink()


def test_only_the_libraries_used_last_are_kept(package, libraries):
    in_use = loader.load(package)
    os.utime(in_use, (0, 0))
    others = [libraries / f"libsinge-{index}.singe" for index in range(loader.MOST_LIBRARIES)]
    for last_used, path in enumerate(others, 1):
        path.touch()
        os.utime(path, (last_used, last_used))
    loader.load(package)
    write_source(package, "return 7;")
    newest = loader.load(package)
    assert set(libraries.glob("libsinge-*")) == {in_use, newest, *others[2:]}


def test_the_cache_is_private_under_any_umask(package, libraries):
    umask = os.umask(0)
    try:
        library = loader.load(package)
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (library, libraries, libraries.parent)]
    assert modes == [0o700] * 3


@pytest.mark.parametrize(("folder", "mode"), [(".", 0o770), (".", 0o1777), ("..", 0o777)])
def test_a_folder_that_others_can_write_is_not_loaded_from(folder, mode, package, libraries):
    loader.load(package)
    exposed = (libraries / folder).resolve()
    exposed.chmod(mode)
    assert f"others can write to {exposed}." in refusal(package)


def test_a_cache_that_cannot_be_written(package, libraries):
    libraries.parent.touch()  # a file in the way stops root too
    assert refusal(package).endswith('export SINGE_CACHE_DIR="$(mktemp -d)"')


def test_no_ninja(package, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(package))
    assert refusal(package).endswith(f"{sys.executable} -m pip install ninja")


def test_no_compiler(package, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    message = refusal(package)
    assert "there is no compiler absent++" in message
    assert message.endswith("sudo apt install g++-12 && export CXX=g++-12")


def test_too_old_a_compiler(package, compiler):
    compiler('[ "$1" = -dumpversion ] && echo 9.4.0')
    message = refusal(package)
    assert "is version 9," in message
    assert message.endswith("sudo apt install g++-12 && export CXX=g++-12")


def test_a_compilers_error_is_shown_and_its_files_removed(package, libraries):
    write_source(package, "return undeclared;")
    message = refusal(package)
    assert "the compiler failed.\nFAILED:" in message
    assert "undeclared" in message
    assert [path.name for path in libraries.iterdir()] == ["lock.singe"]


def test_no_sources(package):
    shutil.rmtree(package / "csrc")
    assert refusal(package).endswith("--no-build-isolation .")


def test_a_rebuild_that_does_not_load_shows_no_symbol(package):
    write_source(package, "return elsewhere();")
    message = refusal(package)
    assert "undefined symbol" not in message
    assert message.endswith("unset CXX CXXFLAGS")
