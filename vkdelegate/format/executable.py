"""An executable: all that a device must do for one set of input shapes, as plain data.

Whoever replays one needs to know no operator. `executable.fbs` is its form in bytes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Node

FLAG_PITCH = 256  # bytes from one fault flag to the next, each of which starts a binding
OVERFLOW = 0xFFFFFFFF


class BufferKind(IntEnum):
    ARENA = 0  # device memory whose contents matter only during a call
    HOST = 1  # mapped memory, for inputs and outputs. There is one at most.
    CALLER = 2  # a device tensor that is passed in or handed back
    WEIGHT = 3  # the bytes under `data_key`
    STATE = 4  # keeps its contents between calls. It starts as those bytes, or else as zeros.
    PACKED = 5  # a weight that one of the prepacks makes
    FLAGS = 6  # mapped memory that starts as zeros, for the fault flags. There is one at most.
    RESULT = 7  # mapped memory for one large output, which the caller may be given as it is


class BufferSpec(NamedTuple):
    kind: BufferKind
    size: int
    name: str = ""  # executables share the weights and the state that have one name
    data_key: str = ""


class PipelineSpec(NamedTuple):
    spirv: bytes
    slots: tuple[int, ...]  # the binding number of each buffer that it uses
    constants: tuple[tuple[int, int], ...]  # (specialization id, value)
    subgroup_size: int  # 0 leaves it to the driver
    is_sliced: bool = False  # whether a dispatch may cover only part of its grid


class Dispatch(NamedTuple):
    pipeline: int
    bindings: list[tuple[int, int, int]]  # a buffer, an offset and a size for each slot
    push: bytes
    grid: tuple[int, int]
    base: tuple[int, int]  # the first workgroup, where this is a slice of a grid
    # For profiles.
    layer: str
    kernel: str
    flops: int


class Port(NamedTuple):
    """Where the row-major elements of an input or an output lie.

    The sizes of an output may depend on data. `shape` then has their bounds, and the elements are
    row-major for the true sizes.
    """

    dtype: DType
    shape: tuple[int, ...]
    buffer: int
    offset: int = 0
    counts: tuple[tuple[int, int], ...] = ()  # a dimension, and where in HOST its size is, as int64
    is_number: bool = False  # its one element is a result of `.item()`, not a tensor


@dataclass(frozen=True, eq=False)
class Rest:
    """What is left to run once the host has read some numbers. See compiler/phases.py."""

    graph: Graph
    reason: str
    # A branch or a loop that the host runs first. The phase before gives its operands last, and its
    # results are the last inputs of `graph`.
    call: Node | None = None


Stage: TypeAlias = list[Dispatch]  # independent dispatches. A barrier follows each stage.


@dataclass
class Executable:
    """An input that is a number has been compiled in, and an output that is one is known."""

    buffers: list[BufferSpec]
    pipelines: list[PipelineSpec]
    submissions: list[list[Stage]]
    inputs: list[Port | bool | int | float]
    outputs: list[Port | bool | int | float]
    # A dispatch that can fail has a word of its own, its flag. The first one set fails the call.
    faults: list[str] = field(default_factory=list)  # what a flag of 1, 2 and so on means
    overflows: list[str] = field(default_factory=list)  # what OVERFLOW means, for each flag
    # Each fills its one output, a packed weight, and comes after those whose outputs it reads.
    prepacks: list[Executable] = field(default_factory=list)
    rest: Rest | None = None  # takes the outputs as its inputs. Such an executable is never stored.

    @property
    def stages(self) -> list[Stage]:
        return [stage for submission in self.submissions for stage in submission]

    @property
    def dispatches(self) -> list[Dispatch]:
        return [dispatch for stage in self.stages for dispatch in stage]

    def bytes_of(self, kind: BufferKind) -> int:
        return sum(buffer.size for buffer in self.buffers if buffer.kind is kind)
