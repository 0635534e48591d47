"""Loads and runs damaged copies of the stored files. Each must run or raise `vkdelegate.Error`.

python -m scripts.stress.fuzz [--cases 20000] [--first 0]

A case's number is its seed, so `--first N --cases 1` repeats one. It needs Linux.
"""

from __future__ import annotations

import argparse
import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from random import Random

import vkdelegate
from scripts.stress import mutations, stored

_MOST_CPU_SECONDS = 60  # for one case
_MOST_SECONDS = 600  # a deadlock uses no CPU, but a busy machine must not look like one
_MOST_HOST_BYTES = 4 << 30
_MOST_DEVICE_BYTES = 8 << 20  # in one piece; the undamaged files need far less
_FAILED = "FAILED"


def damaged_file(number: int) -> stored.Stored:
    random = Random(number)
    files = [stored.read(name) for name in stored.names()]
    (file,) = random.choices(
        files, [1 / len(each.program) for each in files]
    )  # small ones are quick
    in_data = file.data is not None and random.random() < 0.3
    ways = mutations.OF_DATA if in_data else mutations.OF_PROGRAMS
    (damage,) = random.choices(list(ways), list(ways.values()))
    file = replace(file, name=f"{damage.__name__} of {file.name}")
    if in_data and file.data:
        return replace(file, data=damage(random, file.data))
    return replace(file, program=damage(random, file.program))


def attempt(file: stored.Stored) -> str:
    """`ran`, the name of the error, or an account of the failure."""
    from vkdelegate.vk.instance import validation_messages

    validation_messages.clear()
    try:
        with file.load() as model:
            assert repr(model).isprintable()
            for call in file.calls:
                call.run(model)
        outcome = "ran"
    except vkdelegate.Error as error:
        # A senseless call under a mended checksum cannot be told from a bug in its operator.
        is_bug = isinstance(error, vkdelegate.InternalError) and "while planning" not in str(error)
        if is_bug or isinstance(error, vkdelegate.DeviceLostError):
            return f"{_FAILED}: {traceback.format_exc()}"
        is_plain = str(error).replace("\n", "").isprintable()
        outcome = type(error).__name__ if is_plain else f"{_FAILED}: it said {error!r}"
    except Exception:
        return f"{_FAILED}: {traceback.format_exc()}"
    return f"{_FAILED}: {validation_messages[0]}" if validation_messages else outcome


def _work(numbers: range, results: Connection) -> None:
    os.environ.setdefault("VKDELEGATE_VALIDATE", "1")
    os.environ.setdefault("VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1")
    os.environ.setdefault("VK_KHRONOS_VALIDATION_ENABLE_MESSAGE_LIMIT", "0")
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # on lavapipe, compiling is most of the cost
    from vkdelegate.vk.device import open_device

    physical = open_device().physical
    small = physical.target.with_features(max_allocation_bytes=_MOST_DEVICE_BYTES)
    object.__setattr__(physical, "target", small)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_HOST_BYTES, _MOST_HOST_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
        results.send(attempt(damaged_file(number)))


def outcomes(numbers: range) -> Iterator[tuple[int, str]]:
    """Cases run in a worker, which is replaced when one of them ends it."""
    spawn = multiprocessing.get_context("spawn")
    while numbers:
        receiver, sender = spawn.Pipe(duplex=False)
        worker = spawn.Process(target=_work, args=(numbers, sender), daemon=True)
        worker.start()
        sender.close()
        for number in numbers:
            numbers = numbers[1:]
            try:
                yield number, receiver.recv()
            except EOFError:
                worker.join()
                yield number, f"{_FAILED}: it crashed or hung, with status {worker.exitcode}"
                break
        worker.join()


def run(numbers: range) -> Counter[str]:
    """Prints the failures, and counts the outcomes."""
    counts: Counter[str] = Counter()
    for number, outcome in outcomes(numbers):
        counts[outcome.partition(":")[0]] += 1
        if outcome.startswith(_FAILED):
            print(f"Case {number}, {damaged_file(number).name}, {outcome}", flush=True)
        if counts.total() % 1000 == 0 or number == numbers[-1]:
            print(f"{counts.total()} cases: {dict(counts.most_common())}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    sys.exit(_FAILED in run(range(options.first, options.first + options.cases)))


if __name__ == "__main__":
    main()
