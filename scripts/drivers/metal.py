"""Translates shaders to Metal with SPIRV-Cross, as MoltenVK does. Apple's compiler is not run."""

from __future__ import annotations

import hashlib
import subprocess

from scripts.drivers.shims import tree_for


def translation_error(spirv: bytes) -> str:
    tree = tree_for("amd64")
    kept = tree.root.with_name("answers") / "metal" / f"{hashlib.sha256(spirv).hexdigest()}.metal"
    if kept.exists():
        return ""
    command = [*tree.command("spirv-cross"), "--msl", "--msl-version", "20300", "-"]
    done = subprocess.run(command, input=spirv, capture_output=True, env={})
    if done.returncode:
        return f"{done.stderr.decode().strip()} (exit {done.returncode})"
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_bytes(done.stdout)
    return ""
