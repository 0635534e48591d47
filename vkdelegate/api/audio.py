"""Reads sound as models take it: one channel of floats, at their own rate."""

from __future__ import annotations

import io
import os
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import InputError, needing_extras
from vkdelegate.format.source import PathOrBytes

_BLOCK = 1 << 18  # samples at a time, since a header may promise far more than there are
_LOWEST_RATE = 1000
_ENDLESS = 0x7FFF0000  # a program that writes to a pipe promises at least this many bytes
_MISCOUNTED = 64  # bytes: some writers count parts of the header twice


def read_audio(source: PathOrBytes, rate: int) -> NDArray[np.float32]:
    """The mean of a file's channels, from -1 to 1. It may be WAV, FLAC, Ogg or MP3."""
    with needing_extras("Reading sound", "text"):
        import soundfile
        import soxr

    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the recording"
    try:
        data = Path(name).read_bytes() if isinstance(source, str | os.PathLike) else bytes(source)
        if not data:
            raise InputError(f"Cannot read {name}: the file is empty.")
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            # Or soundfile seeks after each block. That garbles an MP3, whose frames draw on earlier
            # ones, and fails in a FLAC from a pipe, which does not know its length.
            file.seekable = lambda: False
            blocks, own_rate = [], file.samplerate
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                blocks.append(block.mean(1))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}.") from error
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"Cannot read {name} as sound: {error.error_string.rstrip('.')}. "
            "Convert it to a WAV file."
        ) from error
    if not blocks:
        raise InputError(f"Cannot read {name}: it has a header, but no samples.")
    if own_rate < _LOWEST_RATE:
        raise InputError(f"Cannot read {name}: {own_rate} samples a second are too few for speech.")
    samples = np.concatenate(blocks)
    if not np.isfinite(samples).all():
        raise InputError(f"Cannot read {name}: some of its samples are infinite or NaN.")
    if (
        data[:4] == b"RIFF"
        and len(data) + _MISCOUNTED < int.from_bytes(data[4:8], "little") < _ENDLESS
    ):
        seconds = len(samples) / own_rate
        warnings.warn(f"The end of {name} is missing, after {seconds:.1f} s.", stacklevel=2)
    return soxr.resample(samples, own_rate, rate) if own_rate != rate else samples
