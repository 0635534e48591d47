"""The Python half of the backend: what ExecuTorch's runtime calls to run a delegate."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vkdelegate.bridge import build, native
from vkdelegate.errors import FormatError, UnsupportedError, only_our_errors
from vkdelegate.format.blob import read_graph
from vkdelegate.format.graph import Graph
from vkdelegate.importer import wire

if TYPE_CHECKING:
    from vkdelegate.runtime.delegate import Delegate
    from vkdelegate.runtime.weights import Weights

_log = logging.getLogger("vkdelegate")


@dataclass
class _SharedByDelegates:
    """What the delegates of one program share, when ExecuTorch loaded it and not we."""

    weights: Weights
    named_data: dict[str, memoryview]
    handles: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class _Instance:
    graph: Graph
    delegate: Delegate
    program: int | None


class _Caller(threading.local):
    """What `calling` tells the callbacks on its thread, and what they tell it."""

    weights: Weights | None = None
    failure: BaseException | None = None


class _Backend:
    def __init__(self) -> None:
        self._library = native.Library(build.bridge_library())
        self._lock = threading.RLock()
        self._handles = itertools.count(1)
        self._instances: dict[int, _Instance] = {}
        self._programs: dict[int, _SharedByDelegates] = {}
        # ExecuTorch keeps pointers to these two.
        self._names = [name.encode() for name in wire.BACKEND_IDS]
        self._callbacks = native.Callbacks(
            native.Init(_guarded(self._init)),
            native.Execute(_guarded(self._execute)),
            native.Destroy(_guarded(self._destroy)),
            native.PYTHON_IS_RUNNING,
        )
        self._library.connect(self._callbacks)
        for name in self._names:
            # A runtime that was built with its own Vulkan backend keeps that.
            if not self._library.register(name) and name.decode() != wire.BACKEND_ID:
                raise UnsupportedError(
                    f"ExecuTorch's runtime refused the backend {name.decode()}: it has one of that "
                    "name already, or too many. Use the executorch wheel's own runtime."
                )

    def _init(self, backend: bytes, program: int, blob: int, size: int, store: int | None) -> int:
        from vkdelegate.runtime.delegate import Delegate

        data, handle = memoryview(native.copy_bytes(blob, size)), next(self._handles)
        read = wire.read_blob(data) if backend.decode() == wire.BACKEND_ID else read_graph(data)
        if _caller.weights is not None:
            graph = _as_graph(read, _caller.weights.named_data, handle)
            self._instances[handle] = _Instance(graph, Delegate(graph, _caller.weights), None)
            return handle
        shared = self._join(program, handle)
        try:
            for key in _data_keys(read) - {"", *shared.named_data}:
                shared.named_data[key] = self._library.named_data(store, key)
            graph = _as_graph(read, shared.named_data, handle)
            self._instances[handle] = _Instance(graph, Delegate(graph, shared.weights), program)
        except BaseException:
            self._leave(program, handle)
            raise
        return handle

    def _execute(self, handle: int, arguments: Any, count: int) -> bool:
        instance = self._instances[handle]
        graph, evalues = instance.graph, arguments[:count]
        if count != len(graph.inputs) + len(graph.outputs):
            raise FormatError("The program calls a delegate wrongly. Export it again.")
        inputs = [self._library.load(e, graph.values[i]) for e, i in zip(evalues, graph.inputs)]
        results = instance.delegate.run(inputs)
        for evalue, index, result in zip(evalues[len(inputs) :], graph.outputs, results):
            self._library.store(evalue, graph.values[index], result)
        return True

    def _destroy(self, handle: int) -> None:
        if instance := self._instances.pop(handle, None):
            instance.delegate.close()
            if instance.program is not None:
                self._leave(instance.program, handle)

    def _join(self, program: int, handle: int) -> _SharedByDelegates:
        from vkdelegate.runtime.weights import Weights
        from vkdelegate.vk.device import open_device

        with self._lock:
            if program not in self._programs:
                named_data: dict[str, memoryview] = {}
                self._programs[program] = _SharedByDelegates(
                    Weights(open_device(), named_data, shares_weights=True), named_data
                )
            self._programs[program].handles.add(handle)
            return self._programs[program]

    def _leave(self, program: int, handle: int) -> None:
        with self._lock:
            self._programs[program].handles.remove(handle)
            if not self._programs[program].handles:
                self._programs.pop(program).weights.close()


def _data_keys(read: Graph | wire.Blob) -> set[str]:
    return {v.data_key for v in read.values} if isinstance(read, Graph) else read.data_keys()


def _as_graph(read: Graph | wire.Blob, named_data: Any, handle: int) -> Graph:
    from vkdelegate.importer.blobs import import_blob

    return read if isinstance(read, Graph) else import_blob(read, named_data, f"delegate {handle}")


_caller = _Caller()
_backend: _Backend | None = None
_installing = threading.Lock()


def install() -> None:
    global _backend
    with _installing:
        if _backend is None:
            _backend = _Backend()


@contextmanager
def calling(weights: Weights) -> Iterator[None]:
    """Surrounds our own calls into ExecuTorch.

    Delegates made inside use `weights`, and an exception in one replaces ExecuTorch's error code.
    """
    _caller.weights = weights
    try:
        yield
    except Exception:
        if _caller.failure is None:
            raise
        raise _caller.failure from None
    finally:
        _caller.weights = _caller.failure = None


def _guarded(callback: Callable[..., int | None]) -> Callable[..., int | None]:
    """An exception cannot pass through C++, so it becomes a result of zero."""

    def call(*arguments: Any) -> int | None:
        try:
            with only_our_errors("running a delegate for ExecuTorch"):
                return callback(*arguments)
        except BaseException as error:
            if _caller.weights is not None:
                _caller.failure = error
            else:
                _log.error("vkdelegate: %s: %s", type(error).__name__, error)
            return 0

    return call
