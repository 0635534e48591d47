"""Runs the stored files with vkdelegate-run, also as built for Windows and for Arm."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from scripts import native
from scripts.drivers.debian import HOME
from scripts.platforms.systems import SYSTEMS
from scripts.stress import stored
from scripts.with_tools import install_from_debian, provide_native_tools

# For each: Debian's package, its compilers with {} for gcc or g++, and CMake's name of the system.
CROSS_COMPILERS = {
    "windows": ("g++-mingw-w64-x86-64-posix", "x86_64-w64-mingw32-{}-posix", "Windows"),
    "arm": ("g++-aarch64-linux-gnu", "aarch64-linux-gnu-{}", "Linux"),
}


def native_files() -> list[str]:
    return [name for name in stored.names() if "/native_" in name]


def assert_answers(
    runner: Sequence[str | Path], name: str, folder: Path, environment: Mapping[str, str]
) -> None:
    """Makes all of a stored file's calls in one process, since they may change state."""
    file, words = stored.read(name), list[str | Path]()
    for number, call in enumerate(file.calls):
        words += ["--then", "--method", call.method]
        for at, array in enumerate(call.inputs):
            np.save(path := folder / f"{number}-in{at}.npy", array)
            words.append(path)
        for at in range(len(call.outputs)):
            words += ["-o", folder / f"{number}-结果{at}.npy"]
    files = sorted(stored.FOLDER.glob(f"{name}.pt[ed]"))
    result = subprocess.run(
        [*runner, *files, *words[1:]], env=environment, capture_output=True, errors="replace"
    )
    said = result.stdout + result.stderr
    assert result.returncode == 0 and "Validation" not in said, said
    for number, call in enumerate(file.calls):
        outputs = [np.load(folder / f"{number}-结果{at}.npy") for at in range(len(call.outputs))]
        file.assert_outputs(call, outputs)


def try_on(platform: str) -> None:
    package, compiler, system = CROSS_COMPILERS[platform]
    provide_native_tools()
    if not shutil.which(compiler.format("g++")):
        install_from_debian(package)
    built = native.build(
        f"native-{platform}",
        CMAKE_BUILD_TYPE="MinSizeRel",
        CMAKE_SYSTEM_NAME=system,
        CMAKE_C_COMPILER=compiler.format("gcc"),
        CMAKE_CXX_COMPILER=compiler.format("g++"),
    )
    (program,) = built.glob("vkdelegate-run*")
    (*launcher, _), environment = SYSTEMS[platform]()  # all but Python itself
    with tempfile.TemporaryDirectory(dir=HOME) as folder:  # where wine may write
        for name in native_files():
            assert_answers([*launcher, program], name, Path(folder), environment)
            print(f"vkdelegate-run passed {name}", flush=True)
