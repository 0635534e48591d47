"""A logical device and its queue: running work, surviving faults, and when objects may go.

Nothing is destroyed while the GPU may be using it, in a forked child, or once Python is exiting.
"""

from __future__ import annotations

import atexit
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

from vkdelegate.errors import DeviceError, DeviceLostError
from vkdelegate.vk.api import NULL, Handle, call, check, create, ffi, lib, vk
from vkdelegate.vk.instance import check_process
from vkdelegate.vk.pacing import Pace, short_seconds
from vkdelegate.vk.physical import PhysicalDevice

_BLOCK_SECONDS = 0.05  # Python handles Ctrl-C only between waits
_MOST_QUEUED = 4  # enough to keep the GPU busy, and little to wait out after Ctrl-C
_TIME_LIMITS = {"software": 600.0}
_USUAL_TIME_LIMIT = 60.0

_contexts: weakref.WeakSet[Context] = weakref.WeakSet()
_busy: set[Context] = set()  # keeps a device alive until the work that was left on it ends


class Submission(NamedTuple):
    info: Any  # a pointer to a VkSubmitInfo, or null to wait for all earlier work
    fence: Any  # a pointer to an unsignalled fence
    pace: Pace  # of the calls that start with this submission


class Context:
    """Every object made on the device refers to this, so the device is destroyed last."""

    def __init__(self, physical: PhysicalDevice, info: Any) -> None:
        self.physical = physical
        self.troubled = False  # whether `recover` must come before any other use
        self.forked = False
        self.loss = ""  # why the device is unusable
        self._time_limit = _time_limit(physical)
        self._short_seconds = short_seconds(physical.kind)
        self._queue_lock, self._recovery_lock = threading.Lock(), threading.Lock()
        self._unfinished: list[Any] = []  # the fences of work that nobody waited out
        self._overdue: list[Any] = []  # those among them that passed the time limit
        self._doomed: deque[tuple[str, Handle]] = deque()
        self.handle = create("Device", physical.handle, info)
        self._finalizer = _when_collected(self, lib.vkDestroyDevice, self.handle, NULL)
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(self.handle, physical.queue_family, 0, queue)
        self._queue = queue[0]
        _contexts.add(self)

    @property
    def may_release(self) -> bool:
        """Whether what its owner has given up is really out of use."""
        return not (self._unfinished or self.forked)

    def execute(self, submissions: Sequence[Submission]) -> None:
        """Runs these in order, and returns once all are done."""
        try:
            self._execute(submissions)
        except DeviceError:
            with suppress(DeviceError):
                self.recover()  # now, so that closing the model frees its memory
            raise

    def _execute(self, submissions: Sequence[Submission]) -> None:
        if not submissions:
            return
        running: list[Any] = []
        pace, start = submissions[0].pace, perf_counter()
        wake, give_up = pace.polling(self._short_seconds)
        try:
            for info, fence, _ in submissions:
                if len(running) == _MOST_QUEUED:
                    self._wait_for_first(running, start + wake, start + give_up)
                running.append(fence)
                with self._queue_lock:
                    result = lib.vkQueueSubmit(self._queue, 1 if info else 0, info, fence[0])
                if result:
                    check("vkQueueSubmit", result)
            while running:
                self._wait_for_first(running, start + wake, start + give_up)
            pace.note(perf_counter() - start)
        except BaseException as error:
            self._unfinished += running
            self.troubled = True
            _busy.add(self)
            if isinstance(error, DeviceLostError):
                self._lose(error)
                raise self._lost_error() from None
            raise

    def recover(self) -> None:
        """Waits out the work of an interrupted call, or raises why the device is unusable."""
        check_process()
        with self._recovery_lock:
            if self.loss:
                raise self._lost_error()
            if left := self._unfinished.copy():
                # Their own fences will not do: an interrupt may have come before the submission.
                with Owned(self) as marker:
                    fence = marker.create("Fence", vk.VkFenceCreateInfo())
                    self._execute([Submission(NULL, ffi.new("VkFence*", fence), Pace())])
                for fence in left:
                    call("vkResetFences", self.handle, 1, fence)
            self._forget(len(left))

    def destroy(self, objects: list[tuple[str, Handle]]) -> None:
        """Destroys these, last first, as soon as that is safe. It takes no lock."""
        self._doomed.extend(reversed(objects))
        with suppress(IndexError):
            while self.may_release:
                kind, handle = self._doomed.popleft()
                function = "vkFreeMemory" if kind == "DeviceMemory" else f"vkDestroy{kind}"
                if kind:
                    getattr(lib, function)(self.handle, handle, NULL)

    def _wait_for_first(self, running: list[Any], wake: float, give_up: float) -> None:
        """Blocks until `wake`, polls until `give_up`, and then blocks again."""
        fence = running[0]
        status, handle, polled = lib.vkGetFenceStatus, self.handle, fence[0]
        nap = wake - perf_counter()
        if nap > 0 and (result := lib.vkWaitForFences(handle, 1, fence, 1, int(nap * 1e9))) < 0:
            check("vkWaitForFences", result)
        while (result := status(handle, polled)) > 0 and perf_counter() < give_up:
            pass
        # Waits are counted, not timed, so that a process that was suspended is not overdue.
        waited = 0.0
        while result > 0:
            if waited >= self._time_limit:
                self._overdue += running
                raise DeviceLostError(
                    f"It did not finish within {self._time_limit:g} s; "
                    "if it is only slow, raise VKDELEGATE_TIMEOUT."
                )
            result = lib.vkWaitForFences(handle, 1, fence, 1, int(_BLOCK_SECONDS * 1e9))
            waited += _BLOCK_SECONDS
        if result:
            check("vkWaitForFences", result)
        if result := lib.vkResetFences(handle, 1, fence):
            check("vkResetFences", result)
        del running[0]

    def _lose(self, error: DeviceLostError) -> None:
        self.loss = self.loss or str(error)
        if not self._overdue:
            with self._queue_lock:
                lib.vkDeviceWaitIdle(self.handle)  # returns in finite time on a lost device
            self._forget(len(self._unfinished))

    def _lost_error(self) -> DeviceLostError:
        return DeviceLostError(
            f"{self.physical.name} was lost. {self.loss} Close the model and load it again."
        )

    def _forget(self, count: int) -> None:
        del self._unfinished[:count]
        if not self._unfinished:
            self.troubled = bool(self.loss)
            _busy.discard(self)
            self.destroy([])

    def _release_if_done(self) -> None:
        if self._overdue and all(
            lib.vkGetFenceStatus(self.handle, fence[0]) in (vk.VK_SUCCESS, vk.VK_ERROR_DEVICE_LOST)
            for fence in self._overdue
        ):
            self._overdue.clear()
            self._forget(len(self._unfinished))


class Owned:
    """Vulkan objects that are destroyed together: by `close`, or when this is collected."""

    def __init__(self, context: Context) -> None:
        if context.forked:
            check_process()
        self._device = context.handle
        self._objects: list[tuple[str, Handle]] = []
        self.close = _when_collected(self, context.destroy, self._objects)

    def create(self, kind: str, *arguments: Any, function: str = "") -> Handle:
        handle = create(kind, self._device, *arguments, function=function)
        self._objects.append((kind, handle))
        return handle

    def keep(self, thing: object) -> None:
        """Keeps a Python object alive until those that are made after it are destroyed."""
        self._objects.append(("", thing))

    def __enter__(self) -> Owned:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def release_overdue() -> None:
    """Frees what was held back for work past its time limit, where that has ended since."""
    for context in list(_busy):
        context._release_if_done()


def _when_collected(owner: object, function: Any, *arguments: Any) -> Any:
    finalizer = weakref.finalize(owner, function, *arguments)
    finalizer.atexit = False  # a daemon thread or another exit handler may still be at work
    return finalizer


def _time_limit(physical: PhysicalDevice) -> float:
    given = os.environ.get("VKDELEGATE_TIMEOUT")
    if not given:
        return _TIME_LIMITS.get(physical.kind, _USUAL_TIME_LIMIT)
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) or math.inf
    raise DeviceError(f"VKDELEGATE_TIMEOUT is {given!r}; set it to seconds, or to 0 for no limit.")


@atexit.register
def _finish_interrupted_work() -> None:
    """A driver that is unloaded in the middle of its work may crash the process."""
    for context in list(_busy):
        with suppress(DeviceError):
            context.recover()


def _disown_all() -> None:
    for context in _contexts:
        context.forked = context.troubled = True
        context._finalizer.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
