"""Runs the stored files, the command and vkdelegate-run on SwiftShader, on Windows and on Arm.

Windows is wine, and Arm is qemu; both compute on lavapipe. What they need is unpacked into
.drivers, or into the folder that VKDELEGATE_DRIVERS names.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from time import perf_counter

from scripts.platforms import runner
from scripts.platforms.systems import SYSTEMS
from scripts.with_tools import ROOT, say

_QUICK_CHECKS = ["conversion", "softmax", "pooling"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make platforms", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SYSTEMS)}")
    parser.add_argument(
        "--quick", action="store_true", help="few checks, by default on SwiftShader"
    )
    parser.add_argument("--native", action="store_true", help="try only vkdelegate-run")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="as in `vkdelegate check`")
    parser.add_argument("--pytest", nargs=argparse.REMAINDER, help="run tests on SwiftShader")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SYSTEMS):
        parser.error(f"there is no platform {min(unknown)!r}; choose from {', '.join(SYSTEMS)}")
    if options.pytest is not None:
        sys.exit(_run("swiftshader", "pytest", *options.pytest))

    words = options.only or (_QUICK_CHECKS if options.quick else [])
    only = ["--only", *words] if words else []
    failed: list[str] = []
    for name in options.names or (["swiftshader"] if options.quick else SYSTEMS):
        start = perf_counter()
        is_quick = options.quick or name == "arm"  # the whole check would take qemu hours
        if name in runner.CROSS_COMPILERS:
            runner.try_on(name)
        if options.native:
            continue
        status = _run(name, "scripts.platforms.trial", *["--quick"] * is_quick, *only)
        failed += [name] if status else []
        verdict = f"FAILED with status {status}" if status else "passed"
        say(f"{name} {verdict} in {perf_counter() - start:.0f} s")
    sys.exit(f"Failed on {', '.join(failed)}." if failed else 0)


def _run(name: str, module: str, *arguments: str) -> int:
    """Its output goes through a pipe, since Windows then encodes that in a narrow code page."""
    python, environment = SYSTEMS[name]()
    with subprocess.Popen(
        [*python, "-u", "-X", "faulthandler", "-m", module, *arguments],
        env=environment,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
    return process.returncode


if __name__ == "__main__":
    main()
