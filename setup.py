"""Puts the C++ sources into the wheel, for `glassrt config`. All else is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class WithNativeSources(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "glassrt", "native")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("native", target)


setup(cmdclass={"build_py": WithNativeSources})
