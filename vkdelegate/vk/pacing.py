"""When to sleep and when to poll, while the GPU works.

A blocking wait wakes up to 0.2 ms late, and polling takes a whole core. So a short call is polled
for, and one that was long before is slept through until just before it is due.
"""

from __future__ import annotations

# The longest call that is polled for from its start. Other GPUs share power with the host's cores.
_SHORT_SECONDS = {"discrete": 0.006, "software": 0.0}
_USUAL_SHORT_SECONDS = 0.001
_LEAST_MARGIN, _MARGIN_SHARE = 0.0006, 0.05  # around the expected end, which may be a late one
_LONGEST_POLLED_FOR = 0.04  # beyond this, waking late is lost in the noise


def short_seconds(kind: str) -> float:
    return _SHORT_SECONDS.get(kind, _USUAL_SHORT_SECONDS)


class Pace:
    """How long a recorded call took the last two times. One slow call does not change the plan."""

    __slots__ = ("earlier", "last")

    def __init__(self) -> None:
        self.earlier = self.last = 0.0

    def note(self, seconds: float) -> None:
        self.earlier, self.last = self.last, seconds

    def polling(self, short: float) -> tuple[float, float]:
        """From when to when to poll, in seconds from the call's start."""
        if self.last <= short or self.earlier <= short:
            return 0.0, short
        expected = min(self.earlier, self.last)
        if not short or expected > _LONGEST_POLLED_FOR:
            return 0.0, 0.0
        margin = max(expected * _MARGIN_SHARE, _LEAST_MARGIN)
        return expected - margin, expected + margin
