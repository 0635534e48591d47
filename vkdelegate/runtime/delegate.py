"""Runs one plain graph: has it compiled for each set of input shapes, and replays the result."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from vkdelegate.compiler.compiler import Input
from vkdelegate.compiler.compute_graph import ComputeGraph
from vkdelegate.errors import InputError, closed_error
from vkdelegate.format.executable import Rest
from vkdelegate.format.flow import Body
from vkdelegate.format.graph import Extent, Graph, Role
from vkdelegate.runtime.device_tensor import DeviceTensor
from vkdelegate.runtime.flow import arguments_of, run_call
from vkdelegate.runtime.player import Plan, Player, Timing
from vkdelegate.runtime.weights import Weights

_MOST_PLANS = 128


class Delegate:
    """Inputs are arrays of exactly the declared types, device tensors, and numbers."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self.graph, self._weights = graph, weights
        self._compiler = weights.compiler.prepare(graph)
        self._player = Player(weights)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        # The phases after the host has read some data, and the bodies that it runs.
        self._parts: dict[Rest | Body, Delegate] = {}
        self._closed = False

    def run(self, inputs: Sequence[Any], on_device: bool = False) -> list[Any]:
        with self._weights.lock:
            phase = self
            while True:
                if self._weights.watcher is not None:
                    kept = [e.copy() if isinstance(e, np.ndarray) else e for e in inputs]
                    self._weights.watcher(phase, kept)
                plan = phase.plan(inputs, on_device)
                inputs = phase._player.run(plan, inputs)
                if (rest := plan.executable.rest) is None:
                    return inputs
                if rest.call:
                    known = len(rest.graph.inputs) - len(rest.call.outputs)
                    arguments = arguments_of(rest.call, inputs[known:])
                    inputs[known:] = run_call(rest.call, arguments, self._run_body)
                phase = self._part(rest)

    def _run_body(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        return self._part(body).run(inputs, on_device=True)

    def _part(self, part: Rest | Body) -> Delegate:
        if part not in self._parts:
            self._parts[part] = Delegate(part.graph, self._weights)
        return self._parts[part]

    def prepare(self) -> None:
        """If only one set of input shapes is possible, does all that a first call would do."""
        inputs = []
        for value in (self.graph.values[index] for index in self.graph.inputs):
            shape = [size for size in value.shape if not isinstance(size, Extent)]
            if value.role is Role.SCALAR or len(shape) != len(value.shape):
                return
            inputs.append(Input(tuple(shape)))
        with self._weights.lock:
            self._player.prepare(self.plan(inputs))

    def plan(self, inputs: Sequence[Any], on_device: bool = False) -> Plan:
        key = (
            on_device,
            *[each.shape if type(each) is np.ndarray else self._key(each) for each in inputs],
        )
        plan = self._plans.get(key)
        if plan is None:
            executable = self._compiler.compile(self._describe(inputs), on_device)
            plan = self._plans[key] = Plan(executable)
            if len(self._plans) > _MOST_PLANS:
                self._plans.popitem(last=False)
        self._plans.move_to_end(key)
        return plan

    def compute_graph(self, inputs: Sequence[Any], on_device: bool = False) -> ComputeGraph:
        """What the compiler makes on its way to the plan, for those who look into its choices."""
        with self._weights.lock:
            return self._compiler.compute_graph(self._describe(inputs), on_device)

    def profile(
        self, inputs: Sequence[Any], on_device: bool = False, repeats: int = 20
    ) -> list[Timing]:
        with self._weights.lock:
            return self._player.profile(self.plan(inputs, on_device), inputs, repeats)

    def close(self) -> None:
        with self._weights.lock:
            self._closed = True
            self._player.close()
            self._plans.clear()
            while self._parts:
                self._parts.popitem()[1].close()

    def _key(self, value: Any) -> Hashable:
        if isinstance(value, DeviceTensor):
            if value._device is not self._weights.device:
                raise InputError(
                    f"A device tensor is on {value._device.name}, not on this model's device, or "
                    "was made before that was lost. Make it again with this model's to_device()."
                )
            return "device", value.shape, value._dtype
        # 0.0 and -0.0 are equal, as are 1 and True.
        return value.shape if isinstance(value, np.ndarray | Input) else repr(value)

    def _describe(self, inputs: Sequence[Any]) -> list[Any]:
        if self._closed:
            raise closed_error()
        for index, given in zip(self.graph.inputs, inputs):
            declared = self.graph.values[index]
            if isinstance(given, DeviceTensor) and given._dtype is not declared.dtype:
                raise InputError(
                    f"Input {declared.name!r} is {given._dtype}, "
                    f"but the model takes {declared.dtype}."
                )
        return [
            Input(each.shape, isinstance(each, DeviceTensor))
            if isinstance(each, np.ndarray | DeviceTensor)
            else each
            for each in inputs
        ]
