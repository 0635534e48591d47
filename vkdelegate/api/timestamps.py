"""Whisper's timestamps, which say where in a long recording its next window should start."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_FRAMES_A_TICK = 2


class Timestamps:
    """The rules are those of transformers' WhisperTimeStampLogitsProcessor.

    Args:
        no_timestamps: The token that turns them off. Those after it are times, a tick apart.
        end: The token that ends a text. Those before it are words.
        latest_first: The most ticks at which a window's speech may start.
    """

    def __init__(self, no_timestamps: int, end: int, latest_first: int | None) -> None:
        self._zero, self._end, self._latest_first = no_timestamps + 1, end, latest_first

    def enforce(self, logits: NDArray[np.float32], answer: list[int]) -> NDArray[np.float32]:
        """Each stretch of words lies between two times, and times never fall."""
        zero, logits = self._zero, logits.copy()
        logits[zero - 1] = -np.inf
        times = [token for token in answer if token >= zero]
        is_after_time = bool(answer) and answer[-1] >= zero
        has_closed = is_after_time and len(answer) > 1 and answer[-2] < zero
        if has_closed:
            logits[: self._end] = -np.inf
        elif is_after_time:
            logits[zero:] = -np.inf
        if times:
            logits[zero : times[-1] + (not has_closed)] = -np.inf
        if not answer:
            logits[:zero] = -np.inf
            if self._latest_first is not None:
                logits[zero + self._latest_first + 1 :] = -np.inf
        if np.logaddexp.reduce(logits[zero:], initial=-np.inf) > logits[:zero].max():
            logits[:zero] = -np.inf
        return logits

    def finished(self, answer: list[int]) -> tuple[list[int], int | None]:
        """The answer without a stretch that the window's end cut off, and the frame where that
        stretch starts, if there is one."""
        is_time = [token >= self._zero for token in answer]
        breaks = [at for at, pair in enumerate(pairwise(is_time)) if all(pair)]
        if not breaks or is_time[-2:] == [False, True]:
            return answer, None
        return answer[: breaks[-1] + 1], (answer[breaks[-1]] - self._zero) * _FRAMES_A_TICK
