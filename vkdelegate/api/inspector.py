"""What the command, `verify` and the benchmarks may see of a loaded model. It is not public."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vkdelegate.api.model import Model
from vkdelegate.runtime.device_tensor import DeviceTensor

if TYPE_CHECKING:
    from vkdelegate.compiler.compute_graph import ComputeGraph
    from vkdelegate.format.executable import Executable
    from vkdelegate.runtime.delegate import Delegate
    from vkdelegate.runtime.player import Timing


@dataclass(frozen=True)
class WatchedCall:
    """One call of a delegate, with a copy of its inputs."""

    delegate: Delegate
    inputs: list[Any]

    @property
    def executable(self) -> Executable:
        return self.delegate.plan(self.inputs, self._on_device).executable

    def compute_graph(self) -> ComputeGraph:
        return self.delegate.compute_graph(self.inputs, self._on_device)

    def profile(self, repeats: int = 20) -> list[Timing]:
        """Each dispatch's median time when it runs alone. State advances with every repeat."""
        return self.delegate.profile(self.inputs, self._on_device, repeats)

    @property
    def _on_device(self) -> bool:
        return DeviceTensor in map(type, self.inputs)


class Inspector:
    def __init__(self, model: Model) -> None:
        self._method, self._loaded = model._method, model._loaded
        self.signature, self.weights = self._method.signature, self._loaded.weights

    @property
    def device_bytes(self) -> int:
        """What all the models on its device hold."""
        return self._loaded.device.memory.used_bytes

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """One result for each of the signature's outputs, from one value for each input."""
        return self._method.run(inputs)

    @contextmanager
    def watching(self) -> Iterator[list[WatchedCall]]:
        """Collects each delegate call that is made inside."""
        calls: list[WatchedCall] = []
        with self.weights.lock:
            self.weights.watcher = lambda *call: calls.append(WatchedCall(*call))
            try:
                yield calls
            finally:
                self.weights.watcher = None
