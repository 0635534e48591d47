"""The weights and the state of one file. Those that are the same get one storage and one name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from math import prod

import numpy as np

from vkdelegate.errors import FormatError, missing_weight_error
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Role, Value
from vkdelegate.ir.tensor import Place, Storage, Tensor
from vkdelegate.ops.table import traits_of
from vkdelegate.ops.traits import Trait


class HeldTensors:
    def __init__(self, named_data: Mapping[str, memoryview] | None) -> None:
        self.data_keys: dict[Storage, str] = {}
        self._named_data = named_data
        self._storages: dict[str, Storage] = {}

    def __getstate__(self) -> dict[str, object]:
        """A worker needs no bytes, since its graph's tensors have been checked."""
        return vars(self) | {"_named_data": None}

    def forget_data(self) -> None:
        """Lets go of the file."""
        self._named_data = {}

    def tensor(self, value: Value) -> Tensor:
        shape = tuple(size for size in value.shape if isinstance(size, int))
        stored, count = value.stored_type.lane, prod(shape) * (1 + value.dtype.is_complex)
        if len(shape) != len(value.shape) or stored.is_float != value.dtype.lane.is_float:
            raise FormatError(
                f"The file is damaged: {value.name!r} has an impossible shape or type."
            )
        if value.role is Role.STATE:
            place, name = Place.STATE, f"state {value.name}"
        else:
            place, name = Place.WEIGHT, f"weight {value.data_key} {stored} {count}"
        if name not in self._storages:
            storage = Storage(stored, count, place, name=name)
            storage.is_narrowed = place is Place.STATE and stored is not value.dtype.lane
            if self._named_data is not None and (value.data_key or place is Place.WEIGHT):
                _check_data(value, storage, self._named_data)
            self._storages[name], self.data_keys[storage] = storage, value.data_key
        shared = self._storages[name]
        if shared.count != count or shared.dtype.is_float != stored.is_float:
            raise FormatError(f"The file's methods disagree about the state {value.name!r}.")
        return Tensor.filling(shared, value.dtype, shape)


def tied_weights(graph: Graph, resident: Mapping[int, Tensor]) -> set[Storage]:
    """Those that several calls read, as they are or through views."""
    viewed = {index: tensor.storage for index, tensor in resident.items()}
    readers: Counter[Storage] = Counter()
    for node in graph.nodes:
        read = [viewed[index] for index in node.inputs() if index in viewed]
        if read and Trait.VIEW in traits_of(node.op):
            viewed |= dict.fromkeys(node.outputs, read[0])
        else:
            readers.update(read)
    return {storage for storage, count in readers.items() if count > 1}


def _check_data(value: Value, storage: Storage, named_data: Mapping[str, memoryview]) -> None:
    if value.data_key not in named_data:
        raise missing_weight_error(value.name)
    data = np.frombuffer(named_data[value.data_key], np.uint8)
    if len(data) != (needed := storage.dtype.byte_size(storage.count)):
        raise FormatError(
            f"The file is damaged: {value.name!r} has {len(data)} bytes, not {needed}."
        )
    # Operators count on booleans being 0 or 1, and turn them into indices.
    if storage.dtype is DType.BOOL and data.max(initial=0) > 1:
        raise FormatError(f"The file is damaged: {value.name!r} is not all 0 and 1.")
    if storage.dtype is DType.BOOL and storage.place is Place.WEIGHT:
        storage.is_all_true = bool(data.all())
