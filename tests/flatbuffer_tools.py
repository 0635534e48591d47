"""FlatBuffers' own compiler, which comes with executorch."""

import shutil
import subprocess
import sys
from pathlib import Path


def flatc(*arguments, cwd):
    program = shutil.which("flatc", path=Path(sys.executable).parent) or "flatc"
    subprocess.run([program, *map(str, arguments)], cwd=cwd, check=True)
