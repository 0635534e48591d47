"""Compiles `backend.cpp` against the installed executorch wheel, once, so the ABI always fits."""

from __future__ import annotations

import atexit
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from vkdelegate.errors import UnsupportedError
from vkdelegate.vk import disk_cache

_SOURCE = Path(__file__).with_name("backend.cpp")


def import_runtime() -> Path:
    """Imports ExecuTorch's runtime, and returns the directory of its package."""
    try:
        import executorch.runtime
    except (ImportError, OSError) as error:
        raise UnsupportedError(
            f"ExecuTorch's runtime cannot be imported ({error}). "
            "Install vkdelegate with its `export` extra."
        ) from error
    return Path(executorch.runtime.__file__).parents[1]


def bridge_library() -> Path:
    package = import_runtime()
    runtime = next((package / "lib").glob("libexecutorch.[sd]*"), None)  # .so or .dylib
    if runtime is None:
        raise UnsupportedError(
            "This build of executorch has no shared runtime library that a backend can join. "
            "Install the wheel of executorch 1.5 or later, for Linux or macOS."
        )
    status = runtime.stat()
    identity = f"{runtime} {status.st_size} {status.st_mtime_ns}".encode() + _SOURCE.read_bytes()
    name = f"bridge-{hashlib.sha256(identity).hexdigest()[:16]}.so"
    library = disk_cache.folder().absolute() / name
    if not os.path.exists(library):
        library = _writable(library.parent) / name
        # Built under another name, so that a second process never loads half a library.
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            _compile(package / "include", runtime, Path(scratch, name))
            os.replace(Path(scratch, name), library)
    return library


def _writable(directory: Path) -> Path:
    """`directory`, or one that lasts for this process if nothing can be written there."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        directory = Path(tempfile.mkdtemp(prefix="vkdelegate-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _compiler() -> list[str]:
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise UnsupportedError(f"CXX is not a command: {error}. Name a compiler in it.") from None
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise UnsupportedError(
        "Joining ExecuTorch's runtime needs a C++17 compiler, once, and none was found. "
        f"Install {'the Xcode tools' if sys.platform == 'darwin' else 'g++'}, or name one in CXX."
    )


def _compile(include: Path, runtime: Path, output: Path) -> None:
    command = [
        *_compiler(),
        *("-std=c++17", "-O1", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS"),
        f"-I{include}",
        f"-I{include / 'executorch/runtime/core/portable_type/c10'}",
        *(str(_SOURCE), str(runtime), f"-Wl,-rpath,{runtime.parent}", "-o", str(output)),
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UnsupportedError(
            f"Cannot start {command[0]}: {error.strerror}. Name a C++17 compiler in CXX."
        ) from None
    if result.returncode != 0:
        raise UnsupportedError(
            "The bridge to ExecuTorch's runtime did not compile. Install a C++17 compiler and "
            f"executorch 1.5.\n{shlex.join(command)}\n{result.stderr[-2000:]}"
        )
