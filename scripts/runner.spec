# How PyInstaller builds the runner. See build_runner.py.

import shutil
import subprocess
import sys
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

import vkdelegate

# The GPU's driver loads these too, and may need newer ones than the build machine has.
FROM_THE_DEVICE = ("libvulkan", "libstdc++", "libgcc_s", "libz.", "libzstd", "libexpat")
# Each start unpacks the whole file, so what no subcommand uses costs time.
UNUSED = """torch executorch vkdelegate.backend vkdelegate.partitioner vkdelegate.pytorch
    vkdelegate.huggingface vkdelegate.text.writer
    setuptools pycparser numpy.f2py numpy.testing numpy.fft numpy.polynomial pydoc unittest asyncio
    multiprocessing xml ssl _hashlib readline _decimal bz2 lzma _multibytecodec _codecs_cn
    _codecs_hk _codecs_iso2022 _codecs_jp _codecs_kr _codecs_tw""".split()

found = Analysis(
    [Path(vkdelegate.__file__).with_name("__main__.py")],
    datas=collect_data_files("vkdelegate", includes=["glsl/spirv/*.spv"]),
    hiddenimports=["_cffi_backend", "vulkan._vulkancache", *collect_submodules("vkdelegate.ops")],
    excludes=UNUSED,
)


def stripped(name, path, kind):
    """Python's own libraries are mostly debugging data. Those from wheels do not survive `strip`."""
    if sys.platform != "linux" or kind == "SYMLINK" or "site-packages" in path:
        return name, path, kind
    copy = shutil.copyfile(path, Path(workpath, Path(name).name))
    subprocess.run(["strip", copy], check=True)
    return name, str(copy), kind


libraries = [
    stripped(*each) for each in found.binaries if not Path(each[0]).name.startswith(FROM_THE_DEVICE)
]
EXE(
    PYZ(found.pure),
    found.scripts,
    libraries,
    found.datas,
    name="vkdelegate",
    upx=False,
)
