"""Everything that is worked out once for a set of input shapes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from vkdelegate.compiler.bounds import Sizes
from vkdelegate.compiler.checks import BoundedBuilder
from vkdelegate.compiler.compute_graph import Address, ComputeGraph
from vkdelegate.compiler.lowering import Lowered, Lowering
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Place, Storage, Tensor, round_up
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.commands import Commands
from vkdelegate.vk.context import Submission
from vkdelegate.vk.memory import Allocation


@dataclass(slots=True)
class Recording:
    """A plan tied to actual memory. The arrays are views of the mapped inputs and outputs."""

    commands: list[Commands]
    submissions: list[Submission]  # one for each of those
    host: Allocation
    inputs: list[tuple[int, NDArray[Any]]]
    outputs: list[NDArray[Any] | None]
    fault: NDArray[Any] | None


class Plan:
    def __init__(
        self,
        lowering: Lowering,
        weights: Weights,
        inputs: Sequence[Lowered],
        sizes: Sizes,
        on_device: bool,
    ) -> None:
        self._weights = weights
        builder = BoundedBuilder(weights.device.features, weights.prepacks)
        self.inputs = inputs
        place = Place.CALLER if on_device else Place.HOST
        self.outputs = lowering.lower(builder, inputs, sizes, place)
        self.faults = builder.faults
        self.graph = ComputeGraph(builder.features, builder.steps)
        self.recordings: dict[Hashable, Recording] = {}

        storages = [each.storage for each in (*inputs, *self.outputs) if isinstance(each, Tensor)]
        self.caller_storages = [storage for storage in storages if storage.place is Place.CALLER]
        self._host_offsets: dict[Storage, int] = {}
        self.host_bytes = 0
        for storage in (self.graph.fault_flag, *storages):
            if storage.place is Place.HOST:
                self._host_offsets[storage] = self.host_bytes
                self.host_bytes += round_up(storage.byte_size, BINDING_ALIGNMENT)

    def record(
        self,
        arenas: Sequence[Allocation],
        host: Allocation,
        borrowed: Sequence[Allocation],
        timed: bool = False,
    ) -> Recording:
        """`borrowed` is the memory of the device tensors: the inputs, then the outputs."""
        self._weights.require(self.graph.storages)
        resident = self._weights.resident
        addresses: dict[Storage, Address] = {
            each: (resident[each], 0) for each in self.graph.storages if each in resident
        }
        addresses |= {storage: (host, offset) for storage, offset in self._host_offsets.items()}
        addresses |= {
            storage: (memory, 0)
            for storage, memory in zip(self.caller_storages, borrowed, strict=True)
        }

        def mapped(value: Lowered) -> NDArray[Any] | None:
            if not isinstance(value, Tensor) or value.storage.place is not Place.HOST:
                return None
            start = self._host_offsets[value.storage]
            data = host.bytes[start : start + value.dtype.byte_size(value.numel)]
            return data.view(value.dtype.numpy).reshape(value.shape)

        flag = self.graph.fault_flag
        commands = self.graph.record(self._weights.device, arenas, addresses, timed)
        return Recording(
            commands,
            [each.submission for each in commands],
            host,
            [(at, array) for at, array in enumerate(map(mapped, self.inputs)) if array is not None],
            [mapped(output) for output in self.outputs],
            mapped(Tensor(flag, flag.dtype, (1,))) if flag in self.graph.storages else None,
        )
