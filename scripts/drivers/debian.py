"""Unpacks Debian's packages into a folder, without root and without touching the system."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from scripts.with_tools import ROOT, say

HOME = Path(os.environ.get("VKDELEGATE_DRIVERS") or ROOT / ".drivers").resolve()

_RELEASE, _BACKPORTS = "trixie", "trixie-backports"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_LOADERS = {"amd64": "ld-linux-x86-64.so.2", "arm64": "ld-linux-aarch64.so.1"}
_TRIPLETS = {"amd64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}


class Tree:
    """These packages with all that they depend on, from the backports where those have them."""

    def __init__(self, architecture: str, packages: Sequence[str]) -> None:
        digest = hashlib.sha256(" ".join(packages).encode()).hexdigest()[:8]
        self._home = HOME / f"{architecture}-{digest}"
        self.root = self._home / "root"
        self.libraries = self.root / "usr/lib" / _TRIPLETS[architecture]
        self._loader = self.libraries / _LOADERS[architecture]
        if not self.root.exists():
            say(f"Unpacking {', '.join(packages)} for {architecture} into {self._home}")
            self._configure(architecture)
            self._unpack(packages)

    def command(self, program: str, preload: Path | None = None) -> list[str]:
        """Starts one of the tree's programs on the tree's own libraries."""
        path = ":".join(str(self.libraries / folder) for folder in ("", "blas", "lapack"))
        preloading = ["--preload", str(preload)] if preload else []
        program = str(self.root / "usr/bin" / program)
        return [str(self._loader), "--library-path", path, *preloading, program]

    def download_source(self, package: str, folder: Path) -> None:
        self._apt("source", "--download-only", package, folder=folder)

    def _configure(self, architecture: str) -> None:
        shutil.rmtree(self._home, ignore_errors=True)  # what an interrupted run left
        for folder in ("lists/partial", "archives/partial", "none"):
            (self._home / folder).mkdir(parents=True)
        (self._home / "status").touch()
        sources = ("deb", _RELEASE), ("deb", _BACKPORTS), ("deb-src", _BACKPORTS)
        mirror = f"[signed-by={_KEYRING}] {_mirror()}"
        lines = [f"{kind} {mirror} {suite} main\n" for kind, suite in sources]
        (self._home / "sources.list").write_text("".join(lines))
        settings = {
            "Dir::State": self._home,
            "Dir::State::status": self._home / "status",
            "Dir::Cache": self._home,
            "Dir::Etc::sourcelist": self._home / "sources.list",
            "Dir::Etc::sourceparts": self._home / "none",
            "Dir::Etc::parts": self._home / "none",  # the system's hooks would act on the system
            "APT::Architecture": architecture,
            "APT::Architectures::": architecture,
            "APT::Default-Release": _BACKPORTS,
            "APT::Install-Recommends": "false",
            "Acquire::Languages": "none",
        }
        lines = [f'{name} "{value}";\n' for name, value in settings.items()]
        proxies = _output("apt-config", "dump", "Acquire::http", "Acquire::https")
        (self._home / "apt.conf").write_text("".join(lines) + proxies)

    def _unpack(self, packages: Sequence[str]) -> None:
        self._apt("update")
        self._apt("install", "--download-only", *packages)
        draft = self._home / "draft"
        for archive in (self._home / "archives").glob("*.deb"):
            subprocess.run(["dpkg", "--extract", archive, draft], check=True)
            archive.unlink()
        draft.rename(self.root)

    def _apt(self, *arguments: str, folder: Path | None = None) -> None:
        environment = os.environ | {"APT_CONFIG": str(self._home / "apt.conf")}
        subprocess.run(["apt-get", "-qq", *arguments], env=environment, cwd=folder, check=True)


def _mirror() -> str:
    """Where this machine gets its own release of Debian from."""
    wanted = "$(RELEASE) $(REPO_URI)"
    listed = _output("apt-get", "indextargets", "--no-release-info", "--format", wanted)
    for suite, _, address in (line.partition(" ") for line in listed.splitlines()):
        if suite in ("bookworm", _RELEASE, "stable", "testing", "sid"):
            return address
    raise SystemExit("apt lists no mirror of Debian. Run this on Debian 12 or newer.")


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        raise SystemExit(f"There is no {command[0]}. Run this on Debian 12 or newer.")
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
