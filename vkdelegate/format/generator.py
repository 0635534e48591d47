"""The random generator: state that all of a file's executables share, and that runtimes seed.

It is two int64s: the seed, and how many draws there have been.
"""

from __future__ import annotations

import os
import secrets
from numbers import Integral

from vkdelegate.errors import InputError

GENERATOR_NAME = "generator"  # also in native/src/runtime/weights.cpp


def choose_seed(seed: object = None) -> int:
    """The seed that is given, or else the environment's, or else a new one."""
    name = "seed"
    if seed is None:
        name = "VKDELEGATE_SEED"
        if not (text := os.environ.get(name)):
            return secrets.randbits(64)
        seed = int(text) if text.isascii() and text.isdecimal() else text
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 1 << 64:
        raise InputError(f"{name} must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
    return int(seed)


def generator_bytes(seed: int) -> bytes:
    """What it holds before the first draw."""
    return seed.to_bytes(16, "little")
