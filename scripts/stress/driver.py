"""Stands between the runtime and the Vulkan loader, to count objects and to play other drivers."""

from __future__ import annotations

import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from vkdelegate.vk import device, staging
from vkdelegate.vk.api import ffi, lib

_CHANGES = {"vkCreate": 1, "vkAllocateMemory": 1, "vkDestroy": -1, "vkFreeMemory": -1}


class Driver:
    def __init__(self) -> None:
        self.stand_ins: dict[str, Callable[..., Any]] = {}  # by the function that each replaces
        self.calls: list[str] | None = None  # set it to collect those that can fail
        self.failure: tuple[int, int] | None = None  # which of `calls` fails, and with what
        self._objects: Counter[str] = Counter()
        self._lock = threading.RLock()

    @property
    def objects(self) -> dict[str, int]:
        """How many of each kind are alive."""
        return {kind: count for kind, count in self._objects.items() if count}

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name) if name.startswith("vk") else getattr(lib, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        real = getattr(lib, name)
        if self.calls is not None and ffi.typeof(real).result is ffi.typeof("VkResult"):
            with self._lock:
                self.calls.append(name)
                if self.failure and self.failure[0] == len(self.calls) - 1:
                    return self.failure[1]
        result = self.stand_ins.get(name, real)(*arguments)
        for verb, change in _CHANGES.items():
            if name.startswith(verb) and not result:
                kind = name.removeprefix(verb).replace("ComputePipelines", "Pipeline")
                with self._lock:
                    self._objects[kind or "Memory"] += change
        return result

    def close_devices(self) -> None:
        """Lets go of the devices, which otherwise stay open for the next model."""
        device._open.clear()
        gc.collect()


@contextmanager
def intercepted() -> Iterator[Driver]:
    """Models that are loaded inside get devices of their own, and go through the driver."""
    driver, package = Driver(), staging.__name__.rpartition(".")[0]
    gc.collect()
    gc.freeze()  # earlier objects then neither slow collections down nor count as destroyed
    with ExitStack() as undo:
        undo.callback(gc.unfreeze)
        undo.enter_context(patch.object(device, "_open", {}))
        for name, module in list(sys.modules.items()):
            if name.startswith(package) and hasattr(module, "lib"):
                undo.enter_context(patch.object(module, "lib", driver))
        undo.callback(driver.close_devices)
        yield driver
