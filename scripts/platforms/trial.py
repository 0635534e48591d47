"""What runs on each platform: the stored files, then every subcommand. It needs no torch."""

from __future__ import annotations

import platform
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import vkdelegate
from scripts.stress import stored
from vkdelegate.cli import main as command

_SMALL = stored.read("v1/state")
_NAME = "模型 модель"  # in no narrow code page


def stored_file(name: str) -> None:
    file = stored.read(name)
    with file.load() as model:
        file.assert_answers(model)


def replacing_a_loaded_file(folder: Path) -> None:
    path, newer = folder / "loaded.pte", folder / "newer.pte"
    path.write_bytes(_SMALL.program)
    newer.write_bytes(stored.read("v1/indices").program)
    with vkdelegate.load(path) as model:
        newer.replace(path)
        _SMALL.assert_answers(model)
    path.unlink()


def subcommand(*words: str | Path, status: int = 0) -> None:
    assert command(list(map(str, words))) == status


def trials(folder: Path, check_options: list[str]) -> dict[str, Callable[[], None]]:
    model, results = folder / f"{_NAME}.pte", folder / f"{_NAME}.npz"
    shutil.copyfile(stored.FOLDER / f"{_SMALL.name}.pte", model)
    return {
        "devices": partial(subcommand, "devices"),
        **{name: partial(stored_file, name) for name in stored.names()},
        "replacing a loaded file": partial(replacing_a_loaded_file, folder),
        "inspect": partial(subcommand, "inspect", model),
        "run": partial(subcommand, "run", model, "--output", results),
        "bench": partial(subcommand, "bench", model),
        "profile": partial(subcommand, "profile", model),
        "a missing file": partial(subcommand, "run", folder / _NAME, status=1),
        "check": partial(subcommand, "check", *check_options),
    }


def main() -> None:
    print(f"Python {platform.python_version()} on {platform.system()}, {platform.machine()}")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, trial in trials(Path(folder), sys.argv[1:]).items():
            start, verdict = perf_counter(), "passed"
            try:
                trial()
            except Exception:
                traceback.print_exc()
                failures, verdict = failures + 1, "FAILED"
            print(f"--- {name}: {verdict} in {perf_counter() - start:.1f} s")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
