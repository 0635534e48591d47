"""Installs vkdelegate as a user would, from a wheel and from a git URL, and uses each install.

Everything happens outside the checkout and without glslc. The wheel holds the working tree, the git
URL the last commit. torch and executorch are borrowed from the environment that runs this script.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]

EXPORT_AND_RUN = """
import sys, numpy, torch, vkdelegate

assert vkdelegate.__file__.startswith(sys.prefix), vkdelegate.__file__
torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
x = torch.randn(4, 32)
expected = module(x).detach()
vkdelegate.export(module.eval(), (x,), "model.pte")
torch.testing.assert_close(vkdelegate.load("model.pte")(x), expected, rtol=0, atol=1e-4)
vkdelegate.register()  # compiles the C++ file, which the install must hold
numpy.save("x.npy", x.numpy())
numpy.save("expected.npy", expected.numpy())
"""
LACKS_TORCH = "import importlib.util; assert importlib.util.find_spec('torch') is None"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "PATH": str(path_without_glslc(Path(scratch, "bin")))}
        environment["VKDELEGATE_CACHE"] = str(Path(scratch, "cache"))
        environment.pop("PYTHONPATH", None)
        wheel = build_wheel(Path(scratch, "tree"), environment)
        check(str(wheel), Path(scratch, "wheel"), environment)
        check(f"git+{ROOT.as_uri()}", Path(scratch, "git"), environment)
    print("Both installs export and run a model, and run it again without torch.")


def path_without_glslc(directory: Path) -> Path:
    """A directory of links to every program on the path but that one."""
    directory.mkdir()
    for folder in filter(Path.is_dir, map(Path, os.get_exec_path())):
        for program in folder.iterdir():
            link = directory / program.name
            if program.name != "glslc" and not link.is_symlink():
                link.symlink_to(program.absolute())
    return directory


def build_wheel(tree: Path, environment: dict[str, str]) -> Path:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", "dist", "."]
    subprocess.run(command, cwd=tree, env=environment, check=True)
    (wheel,) = (tree / "dist").glob("*.whl")
    return wheel


def check(requirement: str, place: Path, environment: dict[str, str]) -> None:
    def run(program: str, *arguments: str) -> None:
        command = [str(place / "venv/bin" / program), *arguments]
        subprocess.run(command, cwd=place, env=environment, check=True)

    print(f"==> {requirement}", flush=True)
    subprocess.run([sys.executable, "-m", "venv", place / "venv"], check=True)
    run("pip", "install", "--quiet", requirement)

    (packages,) = (place / "venv/lib").glob("*/site-packages")
    borrowed = packages / "borrowed.pth"
    borrowed.write_text(sysconfig.get_path("purelib"))
    run("python", "-c", EXPORT_AND_RUN)
    borrowed.unlink()

    run("python", "-c", LACKS_TORCH)
    run("vkdelegate", "run", "model.pte", "x.npy", "-o", "y.npy")
    result, expected = np.load(place / "y.npy"), np.load(place / "expected.npy")
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)


if __name__ == "__main__":
    main()
