"""Runs a command in the development environment, after installing what that still lacks.

Python packages go to .venv. A Vulkan driver, the validation layer and glslc go to .vulkan, from
conda-forge. Without micromamba or conda, they come from Debian instead.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PREFIX = ROOT / ".vulkan"
PYTHON = VENV / "bin/python"
SYSTEM_LAYERS = ("/usr/share", "/usr/local/share", "/etc", "~/.local/share")
LAYER_MANIFEST = "vulkan/explicit_layer.d/VkLayer_khronos_validation.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", choices=["auto", "system"], help="provide a Vulkan device")
    parser.add_argument("--validation", action="store_true", help="provide the validation layer")
    parser.add_argument("--compiler", action="store_true", help="provide a C++ compiler")
    parser.add_argument("--glslc", action="store_true", help="provide the shader compiler")
    parser.add_argument("--native", action="store_true", help="provide what native/ builds with")
    parser.add_argument("--clang", action="store_true", help="provide Clang, with its checkers")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    provide_python()
    if options.driver:
        provide_driver(options.driver)
    if options.validation:
        provide_validation()
    if options.compiler and not any(map(shutil.which, ["c++", "g++", "clang++"])):
        install_from_debian("g++")
    if options.glslc:
        provide_glslc()
    if options.native:
        provide_native_tools()
    if options.clang and not all(map(shutil.which, ["clang++", "clang-tidy", "clang-format"])):
        install_from_debian("clang", "clang-tidy", "clang-format", "libclang-rt-dev")
    prepend("PATH", VENV / "bin")
    os.execvp(options.command[0], options.command)


def provide_python() -> None:
    requirements = ROOT / "requirements-dev.txt"
    wanted = hashlib.sha256(requirements.read_bytes() + (ROOT / "pyproject.toml").read_bytes())
    stamp = VENV / "requirements.sha256"
    if stamp.exists() and stamp.read_text() == wanted.hexdigest():
        return
    if not (VENV / "bin/pip").exists():
        if subprocess.run(
            [sys.executable, "-c", "import ensurepip"], capture_output=True
        ).returncode:
            install_from_debian("python3-venv")
        run(sys.executable, "-m", "venv", VENV)
    say(f"Installing vkdelegate and {requirements.name} (torch, executorch, tools) into .venv")
    run(PYTHON, "-m", "pip", "install", "--quiet", "-r", requirements, "--editable", ROOT)
    stamp.write_text(wanted.hexdigest())


def provide_driver(choice: str) -> None:
    kinds = device_kinds()
    is_chosen = choice == "system" or {"VK_DRIVER_FILES", "VK_ICD_FILENAMES"} & set(os.environ)
    if kinds - {"software"} or (kinds and is_chosen):
        return
    if choice == "auto" and install_from_conda("mesa-lavapipe", "libvulkan-loader"):
        manifests = (PREFIX / "share/vulkan/icd.d").glob("lvp_icd.*.json")
        os.environ["VK_DRIVER_FILES"] = os.pathsep.join(map(str, manifests))
        expose("libvulkan.so.1")
    elif not kinds:
        install_from_debian("libvulkan1", "mesa-vulkan-drivers")


def provide_validation() -> None:
    # A layer should be as new as the driver: an older one objects to extensions it does not know.
    driver_is_ours = str(PREFIX) in os.environ.get("VK_DRIVER_FILES", "")
    installed = any(Path(base, LAYER_MANIFEST).expanduser().exists() for base in SYSTEM_LAYERS)
    if installed and not driver_is_ours:
        return
    if install_from_conda("vulkan-validation-layers", "libvulkan-loader"):
        prepend("VK_ADD_LAYER_PATH", (PREFIX / "share" / LAYER_MANIFEST).parent)
        expose("libvulkan.so.1", "libVkLayer_khronos_validation.so")
    else:
        install_from_debian("vulkan-validationlayers")


def provide_glslc() -> None:
    # Debian 12's glslc cannot compile cooperative matrices, so it is never installed.
    if install_from_conda("shaderc"):
        prepend("PATH", PREFIX / "bin")


def provide_native_tools() -> None:
    # Debian 12's Vulkan headers and CMake are too old.
    if install_from_conda("cmake", "ninja", "flatbuffers", "libvulkan-headers"):
        prepend("PATH", PREFIX / "bin")
    elif not all(map(shutil.which, ["cmake", "ninja", "flatc"])):
        install_from_debian(
            "cmake", "ninja-build", "flatbuffers-compiler", "libflatbuffers-dev", "libvulkan-dev"
        )


def device_kinds() -> set[str]:
    command = [str(PYTHON), "-m", "vkdelegate", "devices", "--json"]
    listing = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    return {device["kind"] for device in json.loads(listing or "[]")}


def install_from_conda(*packages: str) -> bool:
    """False if they are missing and there is nothing to install them with."""
    records = PREFIX / "conda-meta"
    missing = [name for name in packages if not any(records.glob(f"{name}-[0-9]*.json"))]
    tool = conda()
    if missing and tool:
        say(f"Installing {', '.join(missing)} from conda-forge into .vulkan")
        action = "install" if records.exists() else "create"
        run(tool, action, "-qy", "-p", PREFIX, "--override-channels", "-c", "conda-forge", *missing)
    return not missing or tool is not None


def conda() -> str | None:
    return next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)


def install_from_debian(*packages: str) -> None:
    if not shutil.which("apt-get"):
        sys.exit(f"Install your system's counterparts of Debian's {', '.join(packages)}.")
    say(f"Installing {', '.join(packages)} with apt-get")
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    run(*apt, "update")
    run(*apt, "install", "--no-install-recommends", *packages)


def expose(*libraries: str) -> None:
    """Puts just these on the library path. All of .vulkan/lib would shadow the system's own."""
    links = PREFIX / "exposed"
    links.mkdir(exist_ok=True)
    # conda-forge builds against a newer C++ library, which must be the one that torch loads too.
    for name in (*libraries, "libstdc++.so.6"):
        if not (links / name).is_symlink():
            (links / name).symlink_to(Path("../lib", name))
    prepend("LD_LIBRARY_PATH", links)


def prepend(variable: str, directory: Path) -> None:
    rest = [item for item in os.environ.get(variable, "").split(os.pathsep) if item]
    os.environ[variable] = os.pathsep.join(dict.fromkeys([str(directory), *rest]))


def run(*command: str | Path) -> None:
    words = [str(word) for word in command]
    if not shutil.which(words[0]) or subprocess.run(words).returncode:
        sys.exit(f"This failed: {' '.join(words)}")


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
