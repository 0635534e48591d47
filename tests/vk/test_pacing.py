"""Waiting for a simulated GPU, whose blocking waits wake late."""

import pytest

from scripts.stress.driver import intercepted
from vkdelegate.vk import context, pacing
from vkdelegate.vk.api import lib, vk
from vkdelegate.vk.commands import Commands
from vkdelegate.vk.device import open_device

LATENESS, POLL = 2e-4, 5e-6


class Clock:
    now = due = polled = 0.0

    def status(self, device, fence):
        self.now, self.polled = self.now + POLL, self.polled + POLL
        return self.finish(device, [fence]) if self.now >= self.due else vk.VK_NOT_READY

    def wait(self, device, count, fences, every, nanoseconds):
        end = self.now + nanoseconds * 1e-9
        self.now = max(min(end, self.due), self.now) + LATENESS
        return self.finish(device, fences) if self.due <= end else vk.VK_TIMEOUT

    def finish(self, device, fences):
        return lib.vkWaitForFences(device, 1, fences, 1, 10**11)


@pytest.fixture
def calls(monkeypatch):
    """For calls of these lengths on a kind of GPU: how late each ends, and how long it polls."""
    clock = Clock()
    monkeypatch.setattr(context, "perf_counter", lambda: clock.now)
    with intercepted() as driver:

        def run(kind, lengths):
            device = open_device()
            device.context._short_seconds = pacing.short_seconds(kind)
            driver.stand_ins |= {"vkGetFenceStatus": clock.status, "vkWaitForFences": clock.wait}
            commands, found = Commands(device).finish(), []
            for length in lengths:
                clock.due, clock.polled = clock.now + length, 0.0
                commands.run()
                found.append((clock.now - clock.due, clock.polled))
            return found

        yield run


@pytest.mark.parametrize("lengths", [[3e-5] * 4, [5e-3] * 4, [1e-3, 0.03, 1e-3, 0.03, 5e-3]])
def test_a_short_call_is_never_late_even_after_a_slow_one(calls, lengths):
    for length, (late, _) in zip(lengths, calls("discrete", lengths)):
        assert late <= 2 * POLL or length > 5e-3


@pytest.mark.parametrize(
    ("kind", "length"), [("discrete", 0.008), ("discrete", 0.03), ("integrated", 0.004)]
)
def test_a_long_call_is_slept_through_and_still_ends_on_time(calls, kind, length):
    for late, polled in calls(kind, [length, length, length * 1.02, length * 0.99])[2:]:
        assert late <= 2 * POLL
        assert polled < length / 5


@pytest.mark.parametrize(("kind", "length"), [("discrete", 0.2), ("software", 0.004)])
def test_no_core_polls_where_that_gains_nothing(calls, kind, length):
    late, polled = calls(kind, [length] * 3)[-1]
    assert (late, polled) == (pytest.approx(LATENESS), POLL)


def test_a_call_that_ends_early_is_not_slept_past(calls):
    late, _ = calls("discrete", [0.03, 0.03, 0.002])[-1]
    assert late <= LATENESS + 2 * POLL
