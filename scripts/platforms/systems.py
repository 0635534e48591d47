"""How to start Python on each platform. What one needs is fetched when it is first asked for."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from scripts.drivers.debian import HOME, Tree
from scripts.drivers.shims import tree_for
from scripts.with_tools import ROOT, conda, run, say

_WINDOWS_PYTHON = "3.12"
_LOCALES = "/usr/lib/locale"
_PURE_PACKAGES = ("flatbuffers", "vulkan")


class Python(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def swiftshader() -> Python:
    """This very Python, so that it has torch for the tests, on the libraries of Chromium's tree."""
    tree = Tree("amd64", ["chromium-common", "libvulkan1"])
    driver = tree.root / "usr/lib/chromium/vk_swiftshader_icd.json"
    inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    settings = {"VKDELEGATE_VALIDATE": "0", "OMP_NUM_THREADS": "1"}
    return Python(tree.command(sys.executable), _settings(driver) | inherited | settings)


def windows() -> Python:
    """wine starts its own parts by their paths, so the tree is mounted as /usr."""
    tree = Tree("amd64", ["wine64", "wine", "bubblewrap", "mesa-vulkan-drivers"])
    _add_zlib(tree)
    python = _windows_python()
    mounts = ["--bind", tree.root / "usr", "/usr", "--bind", tree.root / "etc", "/etc"]
    for folder in ("bin", "lib", "lib64"):
        mounts += ["--symlink", f"usr/{folder}", f"/{folder}"]
    mounts += ["--ro-bind", _LOCALES, _LOCALES]  # for file names in UTF-8
    mounts += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    mounts += ["--ro-bind", ROOT, ROOT, "--bind", HOME, HOME, "--die-with-parent"]
    command = [*tree.command("bwrap"), *mounts, "/usr/lib/wine/wine64", python]
    settings = {
        "WINEPREFIX": str(HOME / "wine"),
        "WINESERVER": "/usr/lib/wine/wineserver64",
        "WINEDEBUG": "-all",
        # No offers to download or debug. wine's own C library lacks functions that NumPy calls.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=native,builtin",
        "LANG": "C.UTF-8",
        "HOME": "/tmp",
        "XDG_RUNTIME_DIR": "/tmp",
        "USER": "user",
    }
    driver = Path("/usr/share/vulkan/icd.d/lvp_icd.json")
    return Python(list(map(str, command)), _settings(driver) | settings)


def arm() -> Python:
    tree, packages = tree_for("arm64"), HOME / "pure-python"
    if not packages.exists():
        _install(packages, "--no-deps")
    qemu = Tree("amd64", ["qemu-user"]).root / "usr/bin/qemu-aarch64"
    driver = tree.root / "usr/share/vulkan/icd.d/lvp_icd.json"
    # Under qemu, LLVM would take far longer to optimize a shader than to run it.
    environment = _settings(driver) | {"PYTHONPATH": str(packages), "GALLIVM_PERF": "nopt"}
    return Python([str(qemu), *tree.command("python3")], environment)


SYSTEMS: dict[str, Callable[[], Python]] = {
    "swiftshader": swiftshader,
    "windows": windows,
    "arm": arm,
}


def _settings(driver: Path) -> dict[str, str]:
    return {
        "VK_DRIVER_FILES": str(driver),
        "VK_LOADER_LAYERS_DISABLE": "~implicit~",
        "XDG_CACHE_HOME": str(HOME / "cache"),
    }


def _add_zlib(tree: Tree) -> None:
    """What installing wine's package would do: copy this library in, marked as one of wine's."""
    mark, copy = b"Wine builtin DLL\0", tree.libraries / "wine/x86_64-windows/zlib1.dll"
    if not copy.exists():
        library = (tree.root / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes()
        copy.write_bytes(library[:64] + mark + library[64 + len(mark) :])


def _windows_python() -> Path:
    prefix = HOME / f"windows-python-{_WINDOWS_PYTHON}"
    packages = prefix / "Lib/site-packages"
    if not (packages / "vulkan").exists():
        tool = conda() or sys.exit("Python for Windows comes from conda-forge. Install micromamba.")
        say(f"Installing Python for Windows into {prefix}")
        shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted run left
        source = "--platform", "win-64", "--override-channels", "-c", "conda-forge"
        run(tool, "create", "-qy", "-p", prefix, *source, f"python={_WINDOWS_PYTHON}")
        wheels = (
            "--platform=win_amd64",
            f"--python-version={_WINDOWS_PYTHON}",
            "--only-binary=:all:",
        )
        _install(packages, *wheels, "numpy")
    return prefix / "python.exe"


def _install(folder: Path, *more: str) -> None:
    pinned = [f"{name}=={version(name)}" for name in _PURE_PACKAGES]
    run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *more, *pinned)
