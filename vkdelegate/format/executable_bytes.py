"""Writes and reads executables, by the slots of `executable.fbs`.

Reading checks every number that refers to something. It cannot check the SPIR-V, which is code.
"""

from __future__ import annotations

from enum import IntEnum
from math import prod

from vkdelegate.format import flatbuffer
from vkdelegate.format.blob_layout import bits_to_float, float_to_bits
from vkdelegate.format.dtypes import DType
from vkdelegate.format.executable import (
    FLAG_PITCH,
    BufferKind,
    BufferSpec,
    Dispatch,
    Executable,
    PipelineSpec,
    Port,
)
from vkdelegate.format.flatbuffer import Table
from vkdelegate.format.flatbuffer_writer import FlatbufferWriter, Scalar

IDENTIFIER = b"VKDX"

BufferField = IntEnum("BufferField", "KIND SIZE NAME DATA_KEY", start=0)
PipelineField = IntEnum("PipelineField", "MODULE SLOTS CONSTANTS SUBGROUP_SIZE IS_SLICED", start=0)
DispatchField = IntEnum("DispatchField", "PIPELINE BINDINGS PUSH GRID LAYER KERNEL FLOPS", start=0)
PortField = IntEnum("PortField", "DTYPE SHAPE BUFFER OFFSET NUMBER COUNTS IS_NUMBER", start=0)
ExecutableField = IntEnum(
    "ExecutableField",
    "BUFFERS PIPELINES SUBMISSIONS INPUTS OUTPUTS FAULTS OVERFLOWS PREPACKS",
    start=0,
)
_ONLY_FIELD = 0  # of a module, a stage and a submission
_NUMBER_TYPES = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT32}


def write_executable(executable: Executable) -> bytes:
    writer = _Writer()
    return writer.finish(writer.executable(executable), IDENTIFIER)


def read_executable(data: bytes | memoryview) -> Executable:
    root = flatbuffer.root(data, IDENTIFIER, "The executable")
    executable = _executable(root)
    executable.prepacks = [_executable(table) for table in root.tables(ExecutableField.PREPACKS)]
    made: set[str] = set()
    for each in executable.prepacks:
        match each.outputs:
            case [Port(buffer=result)] if each.buffers[result].kind is BufferKind.PACKED:
                made.add(each.buffers[result].name)
            case _:
                raise root.damaged("a prepack makes no packed weight")
        _require_packed(root, each, made)
    _require_packed(root, executable, made)
    return executable


class _Writer(FlatbufferWriter):
    def __init__(self) -> None:
        super().__init__()
        self._modules: dict[bytes, int] = {}

    def executable(self, executable: Executable) -> int:
        submissions = [
            self._list([self._list(list(map(self._dispatch, stage))) for stage in stages])
            for stages in executable.submissions
        ]
        lists = {
            ExecutableField.BUFFERS: list(map(self._buffer, executable.buffers)),
            ExecutableField.PIPELINES: list(map(self._pipeline, executable.pipelines)),
            ExecutableField.SUBMISSIONS: submissions,
            ExecutableField.INPUTS: list(map(self._port, executable.inputs)),
            ExecutableField.OUTPUTS: list(map(self._port, executable.outputs)),
            ExecutableField.FAULTS: list(map(self.string, executable.faults)),
            ExecutableField.OVERFLOWS: list(map(self.string, executable.overflows)),
            ExecutableField.PREPACKS: list(map(self.executable, executable.prepacks)),
        }
        return self.table({slot: self.offsets(items) for slot, items in lists.items()})

    def _list(self, tables: list[int]) -> int:
        return self.table({_ONLY_FIELD: self.offsets(tables)})

    def _buffer(self, buffer: BufferSpec) -> int:
        return self.table(
            {
                BufferField.KIND: Scalar("B", buffer.kind),
                BufferField.SIZE: Scalar("Q", buffer.size),
                BufferField.NAME: self.string(buffer.name),
                BufferField.DATA_KEY: self.string(buffer.data_key),
            }
        )

    def _pipeline(self, pipeline: PipelineSpec) -> int:
        if pipeline.spirv not in self._modules:
            self._modules[pipeline.spirv] = self.table({_ONLY_FIELD: self.words(pipeline.spirv)})
        return self.table(
            {
                PipelineField.MODULE: self._modules[pipeline.spirv],
                PipelineField.SLOTS: self.scalars("I", pipeline.slots),
                PipelineField.CONSTANTS: self.structs("II", pipeline.constants),
                PipelineField.SUBGROUP_SIZE: Scalar("I", pipeline.subgroup_size),
                PipelineField.IS_SLICED: Scalar("?", pipeline.is_sliced),
            }
        )

    def _dispatch(self, dispatch: Dispatch) -> int:
        return self.table(
            {
                DispatchField.PIPELINE: Scalar("I", dispatch.pipeline),
                DispatchField.BINDINGS: self.structs("QQQ", dispatch.bindings),
                DispatchField.PUSH: self.words(dispatch.push),
                DispatchField.GRID: self.scalars("I", dispatch.grid + dispatch.base),
                DispatchField.LAYER: self.string(dispatch.layer),
                DispatchField.KERNEL: self.string(dispatch.kernel),
                DispatchField.FLOPS: Scalar("Q", dispatch.flops),
            }
        )

    def _port(self, port: Port | float) -> int:
        if not isinstance(port, Port):
            bits = float_to_bits(port) if isinstance(port, float) else port
            dtype, number = Scalar("B", _NUMBER_TYPES[type(port)]), Scalar("q", bits, default=None)
            return self.table({PortField.DTYPE: dtype, PortField.NUMBER: number})
        return self.table(
            {
                PortField.DTYPE: Scalar("B", port.dtype),
                PortField.SHAPE: self.scalars("Q", port.shape),
                PortField.BUFFER: Scalar("I", port.buffer),
                PortField.OFFSET: Scalar("Q", port.offset),
                PortField.COUNTS: self.scalars("Q", [n for pair in port.counts for n in pair]),
                PortField.IS_NUMBER: Scalar("?", port.is_number),
            }
        )


def _executable(table: Table) -> Executable:
    buffers = [_buffer(each) for each in table.tables(ExecutableField.BUFFERS)]
    pipelines = [_pipeline(each) for each in table.tables(ExecutableField.PIPELINES)]
    submissions = [
        [
            [_dispatch(each, buffers, pipelines) for each in stage.tables(_ONLY_FIELD)]
            for stage in submission.tables(_ONLY_FIELD)
        ]
        for submission in table.tables(ExecutableField.SUBMISSIONS)
    ]
    inputs, outputs = (
        [_port(each, buffers) for each in table.tables(slot)]
        for slot in (ExecutableField.INPUTS, ExecutableField.OUTPUTS)
    )
    faults, overflows = map(table.strings, (ExecutableField.FAULTS, ExecutableField.OVERFLOWS))
    executable = Executable(buffers, pipelines, submissions, inputs, outputs, faults, overflows)
    if executable.bytes_of(BufferKind.FLAGS) != FLAG_PITCH * len(overflows):
        raise table.damaged("its fault flags do not match their messages")
    return executable


def _buffer(table: Table) -> BufferSpec:
    return BufferSpec(
        table.member(BufferField.KIND, BufferKind),
        table.scalar(BufferField.SIZE, "Q"),
        table.string(BufferField.NAME),
        table.string(BufferField.DATA_KEY),
    )


def _pipeline(table: Table) -> PipelineSpec:
    return PipelineSpec(
        table.required_table(PipelineField.MODULE).words(_ONLY_FIELD),
        table.scalars(PipelineField.SLOTS, "I"),
        tuple(table.structs(PipelineField.CONSTANTS, "II")),
        table.scalar(PipelineField.SUBGROUP_SIZE, "I"),
        table.scalar(PipelineField.IS_SLICED, "?", False),
    )


def _dispatch(table: Table, buffers: list[BufferSpec], pipelines: list[PipelineSpec]) -> Dispatch:
    pipeline, grid = (
        table.scalar(DispatchField.PIPELINE, "I"),
        table.scalars(DispatchField.GRID, "I"),
    )
    bindings = table.structs(DispatchField.BINDINGS, "QQQ")
    if (
        pipeline >= len(pipelines)
        or len(bindings) != len(pipelines[pipeline].slots)
        or len(grid) != 4
    ):
        raise table.damaged("a dispatch does not fit its pipeline")
    for binding in bindings:
        _require_inside(table, buffers, *binding)
    return Dispatch(
        pipeline,
        bindings,
        table.words(DispatchField.PUSH),
        grid[:2],
        grid[2:],
        table.string(DispatchField.LAYER),
        table.string(DispatchField.KERNEL),
        table.scalar(DispatchField.FLOPS, "Q"),
    )


def _port(table: Table, buffers: list[BufferSpec]) -> Port | bool | int | float:
    dtype = table.member(PortField.DTYPE, DType)
    if (bits := table.scalar(PortField.NUMBER, "q", None)) is not None:
        return (
            bits_to_float(bits)
            if dtype.is_float
            else bool(bits)
            if dtype is DType.BOOL
            else int(bits)
        )
    place = table.scalar(PortField.BUFFER, "I"), table.scalar(PortField.OFFSET, "Q")
    shape = table.scalars(PortField.SHAPE, "Q")
    _require_inside(table, buffers, *place, dtype.byte_size(prod(shape)))
    numbers = table.scalars(PortField.COUNTS, "Q")
    counts = tuple(zip(numbers[::2], numbers[1::2]))
    room = sum(buffer.size for buffer in buffers if buffer.kind is BufferKind.HOST)
    if any(dim >= len(shape) or offset + 8 > room for dim, offset in counts):
        raise table.damaged("the size of a result lies outside its buffer")
    return Port(dtype, shape, *place, counts, table.scalar(PortField.IS_NUMBER, "?", False))


def _require_inside(
    table: Table, buffers: list[BufferSpec], buffer: int, offset: int, size: int
) -> None:
    if buffer >= len(buffers) or offset + size > buffers[buffer].size:
        raise table.damaged(f"it reaches outside its buffer {buffer}")


def _require_packed(table: Table, executable: Executable, made: set[str]) -> None:
    if any(each.kind is BufferKind.PACKED and each.name not in made for each in executable.buffers):
        raise table.damaged("it reads a packed weight that nothing has made")
