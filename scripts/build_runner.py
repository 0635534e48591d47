"""Builds dist/vkdelegate: the command as one executable, for a device that has no Python.

The build has an environment of its own, which holds neither torch nor ExecuTorch.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYINSTALLER = "pyinstaller>=6.10,<7"
LARGEST_MEGABYTES = 60
SAMPLE = ROOT / "tests/stored/v1/convolutions.pte"


def main() -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as scratch:

        def run(*command: str | Path) -> None:
            words = [str(word) for word in command]
            if subprocess.run(words, cwd=scratch, env=environment).returncode:
                sys.exit(f"This failed: {' '.join(words)}")

        python = Path(scratch, "venv", "Scripts" if os.name == "nt" else "bin", "python")
        run(sys.executable, "-m", "venv", "venv")
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", ROOT, PYINSTALLER)
        options = "--noconfirm", "--log-level", "WARN", "--distpath", ROOT / "dist"
        run(python, "-m", "PyInstaller", *options, ROOT / "scripts/runner.spec")
        runner = ROOT / "dist" / ("vkdelegate.exe" if os.name == "nt" else "vkdelegate")
    # This plans a model, which takes the operators and the shaders but no GPU.
    report = json.loads(subprocess.check_output([runner, "inspect", SAMPLE, "--json"]))
    if problem := report["methods"][0]["problem"]:
        sys.exit(f"The runner is incomplete. {problem}")
    megabytes = runner.stat().st_size / 1e6
    print(f"{runner.relative_to(ROOT)}: {megabytes:.1f} MB")
    if megabytes > LARGEST_MEGABYTES:
        sys.exit(f"That is over {LARGEST_MEGABYTES} MB.")


if __name__ == "__main__":
    main()
