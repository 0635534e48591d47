"""What ExecuTorch's programs (.pte) hold, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkdelegate.errors import UnsupportedError

SCALAR_TYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    9: "complex64",
    10: "complex128",
    11: "bool",
    15: "bfloat16",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
CONTROL_FLOW = "control flow"
_SHARED_ARENA = 2  # where its memory planner puts shared mutable buffers


def storage_type(dtype: str) -> np.dtype[Any]:
    """The NumPy type that holds elements of this name. bfloat16 is held as its bits."""
    if dtype not in SCALAR_TYPES.values():
        raise UnsupportedError(f"Tensors of {dtype} cannot cross into Python. Cast them first.")
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def arrange(elements: NDArray[Any], shape: Sequence[int], dim_order: Sequence[int]) -> NDArray[Any]:
    """A view of flat `elements` as a tensor whose axes lie in memory in `dim_order`."""
    stored = elements.reshape([shape[axis] for axis in dim_order])
    return stored.transpose([dim_order.index(axis) for axis in range(len(shape))])


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]  # upper bounds, if `dynamic`
    dim_order: tuple[int, ...]
    dynamic: bool
    name: str  # of a buffer or an external constant, where the file keeps it
    data: memoryview | None  # a constant's bytes, or a buffer's first ones
    external: bool  # the bytes are in a .ptd, under `name`
    arena: int | None  # which of ExecuTorch's planned allocations holds it
    offset: int = 0  # where in that


@dataclass(frozen=True)
class References:
    """A list whose items are other values of the method. -1 stands for None."""

    indices: tuple[int, ...]


Value: TypeAlias = "Tensor | References | tuple[float, ...] | bool | int | float | str | None"


@dataclass(frozen=True)
class KernelCall:
    """An operator outside any delegate, such as `aten::add.out`."""

    operator: str
    args: tuple[int, ...]


@dataclass(frozen=True)
class DelegateCall:
    backend: str
    blob: memoryview
    args: tuple[int, ...]  # inputs, then results


@dataclass(frozen=True)
class Method:
    name: str
    values: list[Value]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # inputs that the method changes, then its results
    instructions: list[KernelCall | DelegateCall]
    input_tree: str
    output_tree: str

    @property
    def shares_buffers(self) -> bool:
        """Whether ExecuTorch keeps buffers of this method where other methods see them too."""
        return any(
            isinstance(v, Tensor) and v.name and v.arena == _SHARED_ARENA for v in self.values
        )


@dataclass(frozen=True)
class Program:
    methods: dict[str, Method]
    named_data: dict[str, memoryview]


class Addresses:
    """Restores a method's views of fixed shape, for which ExecuTorch makes no call.

    It gives such a view the address of its base: the tensor that was put there last.
    """

    def __init__(self, method: Method) -> None:
        self._places = {
            index: (value.arena, value.offset)
            for index, value in enumerate(method.values)
            if isinstance(value, Tensor) and value.arena is not None and all(value.shape)
        }
        self._occupants: dict[tuple[int, int], int] = {}
        self.made: set[int] = set()

    def fill(self, indices: Sequence[int]) -> None:
        """Takes these values as made. Of those at one address, the last stays there."""
        self.made.update(indices)
        self._occupants |= {self._places[i]: i for i in indices if i in self._places}

    def base_of(self, index: int) -> int | None:
        """What this value views, if nothing has made it. It then counts as made."""
        is_open = index not in self.made and index in self._places
        base = self._occupants.get(self._places[index]) if is_open else None
        if base is not None:
            self.made.add(index)
        return base
