"""Compiles the shaders to SPIR-V. Run it as a script; it needs only `glslc`.

A shader with the line `#pragma variant NAME` is compiled a second time with `NAME` defined.
Several names on one line are defined together.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
COMPILED = ROOT / "spirv"

_NEWER_VULKAN = {"CONVERSIONS": "1.3"}  # for the variants whose extensions insist on it
_KEEPER = "void keep_vocabulary()"
_SIGNATURE = re.compile(r"\b(?:void|float|uint|uvec2|vec4)\s+(\w+)\s*\(([\w\s,]*)\)\s*\{")


def stale() -> list[str]:
    """The shaders whose SPIR-V was not built from today's sources."""
    return [source.stem for source in sorted(ROOT.glob("*.comp")) if not _is_current(source)]


def build() -> None:
    if not shutil.which("glslc"):
        raise SystemExit(
            "glslc was not found. Install shaderc 2025 or newer, or run `make shaders`."
        )
    COMPILED.mkdir(exist_ok=True)
    for compiled in COMPILED.iterdir():
        if not (ROOT / f"{compiled.name.partition('.')[0]}.comp").exists():
            compiled.unlink()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_compile, stale()))


def _is_current(source: Path) -> bool:
    stamp = COMPILED / f"{source.stem}.sha256"
    return stamp.exists() and stamp.read_text().strip() == _digest(source)


def _digest(source: Path) -> str:
    return hashlib.sha256(_with_includes(source).encode()).hexdigest()


def _with_includes(source: Path) -> str:
    text = source.read_text(encoding="utf-8")
    included = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    return text + "".join(_with_includes(ROOT / name) for name in included)


def _compile(name: str) -> None:
    source = ROOT / f"{name}.comp"
    digest = _digest(source)
    dropped = set(COMPILED.glob(f"{name}.*.spv"))  # variants that the source no longer has
    variants = re.findall(r"^#pragma variant ([\w ]+)", source.read_text(), re.MULTILINE)
    for variant in ["", *variants]:
        vulkan = _NEWER_VULKAN.get(variant, "1.1")
        text = _glslc("-E", *[f"-D{word}" for word in variant.split()], str(source), vulkan=vulkan)
        target = COMPILED / ".".join([name, *variant.lower().split(), "spv"])
        draft = target.with_suffix(f".{os.getpid()}")
        # Unoptimized, because the runtime finds functions and parameters by their names.
        options = "-O0", "-fshader-stage=compute", "-o", str(draft), "-"
        _glslc(*options, vulkan=vulkan, stdin=text + _keeper(text))
        draft.replace(target)
        dropped.discard(target)
    for target in dropped:
        target.unlink()
    (COMPILED / f"{name}.sha256").write_text(digest + "\n")


def _keeper(text: str) -> str:
    """A function that calls everything a chain may need, since glslc drops uncalled functions."""
    vocabulary, found, _ = text.partition(_KEEPER)
    if not found:
        return ""
    calls = []
    for name, parameters in _SIGNATURE.findall(vocabulary):
        zeros = [f"{item.split()[0]}(0)" for item in parameters.split(",") if item.strip()]
        calls.append(f"{name}({', '.join(zeros)});")
    return f"{_KEEPER} {{ {' '.join(calls)} }}\n"


def _glslc(*arguments: str, vulkan: str, stdin: str | None = None) -> str:
    command = ["glslc", f"--target-env=vulkan{vulkan}", f"-I{ROOT}", *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


if __name__ == "__main__":
    names = stale()
    build()
    print("compiled:", ", ".join(names) or "nothing was stale", file=sys.stderr)
