import runpy
import shutil
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

native = runpy.run_path("singe_ops/_native/build.py")


class BuildNative(build_ext):
    """The library is loaded by torch and not imported, so it has its own name and build."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(native["LIBRARY_NAME"]))

    def build_extension(self, ext: Extension) -> None:
        folder = Path("build", Path(native["LIBRARY_NAME"]).stem)
        try:
            library = native["build"](Path("csrc"), folder)
        except native["BuildError"] as error:
            raise CompileError(error) from None
        staged = Path(self.build_lib, "singe_ops")
        # What an earlier build staged came from other sources, and must not be shipped.
        shutil.rmtree(staged / "csrc", ignore_errors=True)
        for stale in staged.glob("libsinge-*.so"):
            stale.unlink()
        shutil.copytree("csrc", staged / "csrc")  # for a rebuild under another torch
        shutil.copy(library, staged)


class WheelForAnyPython(bdist_wheel):
    """The library uses none of Python's C API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=find_packages(include=["singe_ops*"]),
    package_data={"singe_ops": ["py.typed"]},
    ext_modules=[Extension("singe_ops.libsinge", sources=[])],
    cmdclass={"build_ext": BuildNative, "bdist_wheel": WheelForAnyPython},
)
