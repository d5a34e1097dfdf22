import runpy
import shutil
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

native = runpy.run_path("singe_ops/_build.py")


class BuildNative(build_ext):
    """The library is loaded by torch and not imported, so it has its own name and build."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(native["LIBRARY_NAME"]))

    def build_extension(self, ext: Extension) -> None:
        folder = Path("build", Path(native["LIBRARY_NAME"]).stem)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(native["build"](Path("csrc"), folder), target)


setup(
    packages=find_packages(include=["singe_ops*"]),
    package_data={"singe_ops": ["py.typed"]},
    ext_modules=[Extension("singe_ops.libsinge", sorted(map(str, Path("csrc").glob("*/*"))))],
    cmdclass={"build_ext": BuildNative},
)
