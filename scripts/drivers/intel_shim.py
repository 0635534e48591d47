"""Builds Mesa's stand-in for Intel's kernel driver, which no package holds."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

from scripts.drivers.debian import Tree
from scripts.with_tools import say

PACKAGES = ("libdrm-dev", "python3-mako", "python3-yaml")

_FOLDERS = "include src/c11 src/compiler/*.h src/drm-shim src/intel src/util"
_SOURCES = "drm-shim/*.c intel/tools/intel_noop_drm_shim.c intel/dev/intel_device_info.c"
_SOURCES += " intel/dev/i915/*.c"
_UTILITIES = "anon_file futex hash_table log os_file os_misc ralloc set simple_mtx u_call_once"
_UTILITIES += " u_debug u_process vma"
_DEFINES = "_GNU_SOURCE HAVE_ENDIAN_H HAVE_LIBDRM HAVE_LINUX_FUTEX_H HAVE_MEMFD_CREATE HAVE_PTHREAD"
_DEFINES += (
    " HAVE_PROGRAM_INVOCATION_NAME HAVE_SECURE_GETENV HAVE_STRUCT_TIMESPEC HAVE_SYSCONF NDEBUG"
)
_WITHOUT_JSON = "int intel_device_info_from_json() { return 0; }\n"  # it would need a parser


def intel_shim(tree: Tree) -> Path:
    library = tree.libraries / "libintel_noop_drm_shim.so"
    if library.exists():
        return library
    say("Building Intel's shim from Mesa's sources")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tree.download_source("mesa", folder)
        (archive,) = folder.glob("mesa_*.orig.tar.?z")
        wanted = [f"*/{each}" for each in _FOLDERS.split()]
        options = "--strip-components=1", "--wildcards", "--no-wildcards-match-slash"
        subprocess.run(["tar", "-xf", archive, *options, *wanted], cwd=folder, check=True)
        _generate(tree, folder / "src")
        _compile(tree, folder / "src", library)
    return library


def _generate(tree: Tree, source: Path) -> None:
    def python(folder: str, *arguments: str) -> bytes:
        command = [*tree.command("python3"), *arguments]
        return subprocess.check_output(command, cwd=source / folder, env={})

    python("intel/dev", "gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c")
    python("intel/dev", "intel_device_info_gen_h.py", "intel_device_info_gen.h")
    formats = python("util/format", "u_format_table.py", "u_format.yaml", "--enums")
    (source / "util/format/u_format_gen.h").write_bytes(formats)
    (source / "drm-shim/without_json.c").write_text(_WITHOUT_JSON)


def _compile(tree: Tree, source: Path, library: Path) -> None:
    files = [file for pattern in _SOURCES.split() for file in source.glob(pattern)]
    files += [source / f"util/{name}.c" for name in _UTILITIES.split()]
    files += [source / "intel/dev/intel_wa.c", source / "c11/impl/threads_posix.c"]
    includes = [f"-I{folder}" for folder in ("../include", ".", "intel", "intel/dev", "util")]
    includes += [f"-idirafter{tree.root}/usr/include/{folder}" for folder in ("", "libdrm")]
    # What the shim never calls is dropped, and with it the need for most of Mesa.
    options = "-w -shared -fPIC -fvisibility=hidden -ffunction-sections -Wl,--gc-sections,-z,defs"
    defines = [f"-D{name}" for name in _DEFINES.split()]
    command = ["cc", *options.split(), *includes, *defines, "-o", library, *files, "-lm"]
    command.append(tree.libraries / "libdrm.so.2")
    subprocess.run(command, cwd=source, check=True)
