"""A model file on a device: the weights, state and lifetime that all of its methods share."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from vkdelegate.api.interpreter import Interpreter, foreign_operators
from vkdelegate.api.method import LoadedMethod, Runner
from vkdelegate.api.model_file import ModelFile
from vkdelegate.api.signature import Signature
from vkdelegate.errors import closed_error
from vkdelegate.format import pte
from vkdelegate.format.graph import Graph
from vkdelegate.format.target import Target

if TYPE_CHECKING:
    from vkdelegate.api.executorch_runner import NativeProgram
    from vkdelegate.runtime.delegate import Delegate
    from vkdelegate.runtime.weights import SharedWeights


class LoadedFile:
    """Methods are loaded when first asked for. The GPU's modules are imported only here, because
    importing them fails without a Vulkan loader."""

    def __init__(
        self,
        file: ModelFile,
        selector: int | str | None,
        shared: SharedWeights | None = None,
        target: Target | None = None,
        *,
        prepare: bool = True,
        seed: int | None = None,
    ) -> None:
        """With `prepare`, a method of fixed shapes gets ready for inputs on the host."""
        from vkdelegate.runtime.weights import Weights
        from vkdelegate.vk.device import open_device

        self.selector, self.seed = selector, seed
        self.device = open_device(selector)
        self._file: ModelFile | None = file
        self._methods: dict[str, LoadedMethod] = {}
        self._buffers: dict[Hashable, Any] = {}
        self._native: NativeProgram | None = None
        self._prepare = prepare
        self.weights = Weights(
            self.device,
            file.named_data,
            target,
            shared,
            seed,
            shares_weights=file.graph_count > 1,
        )
        self._lock = self.weights.lock
        self._cleanup = ExitStack()
        self._cleanup.callback(self.weights.close)

    @property
    def file(self) -> ModelFile:
        if self._file is None:
            raise closed_error()
        return self._file

    def method(self, name: str | None) -> LoadedMethod:
        self.device.check()
        with self._lock:
            plan = self.file.method(name)
            if plan.name not in self._methods:
                graphs = self.file.graphs(plan)
                self.file.require_weights(plan, graphs)
                signature = Signature(plan, graphs)
                runner = self._runner(plan, graphs)
                uses_cpu = len(graphs) < len(plan.instructions)
                writes = uses_cpu or any(graph.updates for graph in graphs.values())
                method = LoadedMethod(plan, signature, runner, self.weights, writes)
                self._methods[plan.name] = method
                self._cleanup.callback(method.close)
            return self._methods[plan.name]

    def delegate(self, graph: Graph) -> Delegate:
        """Runs a graph that is not in the file, but shares its weights, state and lifetime."""
        from vkdelegate.runtime.delegate import Delegate

        with self._lock:
            if self._file is None:
                raise closed_error()
            delegate = Delegate(graph, self.weights)
            self._cleanup.callback(delegate.close)
            return delegate

    def reset_state(self) -> None:
        self.device.check()
        with self._lock:
            if self._file is None:
                raise closed_error()
            self.weights.reset_state()
            self._buffers.clear()
            if self._native is not None:
                self._native.reset_state()

    def close(self) -> None:
        if self.device.context.forked:  # all of it is the parent's
            return
        with self._lock:
            self._file = self._native = None
            self._buffers.clear()
            self._cleanup.close()

    def _runner(self, plan: pte.Method, graphs: dict[int, Graph]) -> Runner:
        from vkdelegate.runtime.delegate import Delegate

        if operators := self._foreign_operators(plan):
            return self._native_program().runner(plan, operators, needs_bridge=bool(graphs))
        with ExitStack() as made:
            delegates = {}
            for position, graph in graphs.items():
                delegates[position] = Delegate(graph, self.weights)
                made.callback(delegates[position].close)
                if self._prepare:
                    delegates[position].prepare()
            runner = Interpreter(plan, graphs, delegates, self.file.named_data, self._buffers)
            self._cleanup.push(made.pop_all())
        return runner

    def _foreign_operators(self, plan: pte.Method) -> list[str]:
        # Buffers that the CPU shares between methods must all live in the same runtime.
        peers = [plan]
        if plan.shares_buffers:
            peers = [method for method in self.file.methods.values() if method.shares_buffers]
        return sorted({name for method in peers for name in foreign_operators(method)})

    def _native_program(self) -> NativeProgram:
        from vkdelegate.api.executorch_runner import NativeProgram

        if self._native is None:
            self._native = NativeProgram(self.file, self.weights)
            self._cleanup.callback(self._native.close)
        return self._native
