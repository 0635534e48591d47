"""Builds the C++ in native/ into build/: for use, for the tests, or for the fuzzer."""

from __future__ import annotations

import argparse
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from scripts.with_tools import PREFIX, ROOT, run

SOURCES = ROOT / "native"
_SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all -gline-tables-only"


def build(name: str, *targets: str, **settings: str) -> Path:
    """Each binary is compiled as one unit, which takes a fifth of the time."""
    folder, executorch = ROOT / "build" / name, find_spec("executorch")
    packages = (executorch and executorch.submodule_search_locations) or ()
    settings = {
        "CMAKE_PREFIX_PATH": ";".join([str(PREFIX), *packages]),
        "CMAKE_UNITY_BUILD": "ON",
        "CMAKE_UNITY_BUILD_BATCH_SIZE": "0",
        **settings,
    }
    definitions = [f"-D{key}={value}" for key, value in settings.items()]
    run("cmake", "-S", SOURCES, "-B", folder, "-G", "Ninja", "--log-level=WARNING", *definitions)
    run("ninja", "--quiet", "-C", folder, *targets)
    return folder


def release() -> Path:
    return build(
        "native",
        CMAKE_BUILD_TYPE="MinSizeRel",
        CMAKE_EXE_LINKER_FLAGS="-s",
        VKDELEGATE_BACKEND="ON",
    )


def sanitized(*targets: str) -> Path:
    return build(
        "sanitized",
        *targets,
        CMAKE_C_COMPILER="clang",
        CMAKE_CXX_COMPILER="clang++",
        CMAKE_C_FLAGS=f"{_SANITIZERS} -Werror",
        CMAKE_CXX_FLAGS=f"{_SANITIZERS} -Werror",
        CMAKE_EXPORT_COMPILE_COMMANDS="ON",
        VKDELEGATE_BACKEND="ON",
        VKDELEGATE_TESTS="ON",
        VKDELEGATE_FUZZER="ON",
    )


def lint(folder: Path) -> None:
    files = [path for path in SOURCES.rglob("*") if path.suffix in (".c", ".cpp", ".h")]
    run("clang-format", "--dry-run", "--Werror", *files)
    units = [path for path in folder.rglob("unity_*.cxx") if "fuzz_reader" not in str(path)]
    units.append(SOURCES / "src/base/system_posix.cpp")
    run("clang-tidy", "--quiet", f"--config-file={SOURCES / '.clang-tidy'}", "-p", folder, *units)


def test(arguments: list[str]) -> None:
    os.environ["VKDELEGATE_NATIVE"] = str(release())
    os.environ["VKDELEGATE_SANITIZED"] = str(folder := sanitized())
    lint(folder)
    run("pytest", "-n", "2", *sorted((ROOT / "tests/native").glob("check_*.py")), *arguments)


def fuzz(arguments: list[str]) -> None:
    """It starts from the stored files, each with its weights after it."""
    folder = sanitized("fuzz_reader")
    corpus = folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for program in (ROOT / "tests/stored").glob("*/native_*.pte"):
        with open(shutil.copy(program, corpus), "ab") as seed:
            if program.with_suffix(".ptd").exists():
                seed.write(program.with_suffix(".ptd").read_bytes())
    options = ["-max_total_time=1200", f"-artifact_prefix={folder}/", *arguments]
    run(folder / "fuzz_reader", *options, corpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["release", "test", "fuzz"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for pytest or libFuzzer")
    options = parser.parse_args()
    if options.task == "release":
        print(f"The libraries and vkdelegate-run are in {release()}")
    else:
        (test if options.task == "test" else fuzz)(options.arguments)


if __name__ == "__main__":
    main()
