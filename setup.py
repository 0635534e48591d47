"""Keeps stale SPIR-V out of a build. Everything else is in pyproject.toml."""

import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithShaders(build_py):
    def run(self) -> None:
        shaders = runpy.run_path(str(Path(__file__).parent / "vkdelegate/glsl/build.py"))
        # An editable install shows later rebuilds, and is how `make shaders` gets its tools.
        if not self.editable_mode and (stale := shaders["stale"]()):
            if not shutil.which("glslc"):
                raise SystemExit(
                    f"The SPIR-V of {', '.join(stale)} is older than its sources, and glslc was "
                    "not found. Run `make shaders` first."
                )
            shaders["build"]()
        super().run()


setup(cmdclass={"build_py": BuildWithShaders})
