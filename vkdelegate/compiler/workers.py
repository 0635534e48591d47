"""Compiles many sizes of one graph on several cores.

`multiprocessing` would run the user's export script again in each worker, or fork its threads.
These workers import only the compiler.
"""

from __future__ import annotations

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

from vkdelegate.compiler.compiler import GraphCompiler, Input
from vkdelegate.errors import Error, ExportError
from vkdelegate.format.executable import Executable

Call: TypeAlias = Sequence[Input | float]

_LEAST_CALLS_EACH = 64  # that repay a worker's start
_MOST_WORKERS = 8


def compile_all(
    compiler: GraphCompiler, calls: Sequence[Call]
) -> Generator[Executable | Error, None, None]:
    """For each call in order, its executable or why it has none."""
    count = min(len(calls) // _LEAST_CALLS_EACH, os.cpu_count() or 1, _MOST_WORKERS)
    if count < 2:
        yield from _compile(compiler, calls)
        return
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with TemporaryDirectory() as folder, ExitStack() as running:
        workers = {}
        for at in range(count):
            path = Path(folder, str(at))
            share = calls[at * len(calls) // count : (at + 1) * len(calls) // count]
            path.write_bytes(pickle.dumps((compiler, share)))
            command = [sys.executable, "-m", __name__, str(path)]
            workers[path] = running.enter_context(
                subprocess.Popen(command, cwd=folder, env=environment)
            )
            running.callback(workers[path].kill)
        for path, worker in workers.items():
            if status := worker.wait():
                raise ExportError(f"A process that compiles for `native` ended with {status}.")
            yield from pickle.loads(path.read_bytes())


def _compile(compiler: GraphCompiler, calls: Sequence[Call]) -> Iterator[Executable | Error]:
    for inputs in calls:
        try:
            yield compiler.compile(inputs)
        except Error as error:
            yield error


def _work(path: Path) -> None:
    gc.set_threshold(100_000)  # all that it makes is kept, so most collections would find nothing
    path.write_bytes(pickle.dumps(list(_compile(*pickle.loads(path.read_bytes())))))


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
