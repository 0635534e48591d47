"""Writes a library, and the trailer by which a delegate's blob refers to it."""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from dataclasses import astuple

from vkdelegate.format import native_layout as layout
from vkdelegate.format.blob_layout import HEADER
from vkdelegate.format.device_needs import Condition, Pattern
from vkdelegate.format.executable import PipelineSpec
from vkdelegate.format.flatbuffer_writer import FlatbufferWriter, Scalar, Struct
from vkdelegate.format.native import Delegate, Library, Method, Parameter, Resident, Rung
from vkdelegate.format.native_layout import (
    ConditionField,
    DelegateField,
    LibraryField,
    MethodField,
    ModuleField,
    NeedsField,
    ParameterField,
    PatternField,
    PipelineField,
    ResidentField,
    RungField,
    TemplateField,
)
from vkdelegate.format.native_tapes import Template, templates
from vkdelegate.format.target import Fragment

_WIDE_FIELDS = (NeedsField.MAX_BINDING_BYTES, NeedsField.MAX_ALLOCATION_BYTES)


def write_library(library: Library) -> tuple[str, bytes]:
    """Its key among the named data, and its bytes."""
    writer = _Writer()
    body = writer.finish(writer.library(library), layout.IDENTIFIER)
    header = HEADER.pack(layout.MAGIC, library.version, len(body), zlib.crc32(body))
    return layout.KEY_PREFIX + hashlib.sha256(body).hexdigest()[:32], header + body


def trailer(key: str, delegate: int) -> bytes:
    start = struct.pack("<4sI", layout.MAGIC, delegate) + key.encode()
    return start + struct.pack("<I", zlib.crc32(start))


class _Writer(FlatbufferWriter):
    def library(self, library: Library) -> int:
        modules: dict[bytes, int] = {}
        pipelines = [
            self._pipeline(each, modules.setdefault(each.spirv, len(modules)))
            for each in library.pipelines
        ]
        lists = {
            LibraryField.MODULES: [self.table({ModuleField.SPIRV: self.words(m)}) for m in modules],
            LibraryField.PIPELINES: pipelines,
            LibraryField.MESSAGES: list(map(self.string, library.messages)),
            LibraryField.RUNGS: list(map(self._rung, library.rungs)),
            LibraryField.METHODS: list(map(self._method, library.methods)),
        }
        return self.table({slot: self.offsets(items) for slot, items in lists.items()})

    def _pipeline(self, pipeline: PipelineSpec, module: int) -> int:
        return self.table(
            {
                PipelineField.MODULE: Scalar("I", module),
                PipelineField.SLOTS: self.scalars("I", pipeline.slots),
                PipelineField.CONSTANTS: self.structs("II", pipeline.constants),
                PipelineField.SUBGROUP_SIZE: Scalar("I", pipeline.subgroup_size),
                PipelineField.IS_SLICED: Scalar("?", pipeline.is_sliced),
            }
        )

    def _rung(self, rung: Rung) -> int:
        compact = json.dumps(json.loads(rung.target.to_json()), separators=(",", ":"))
        return self.table(
            {
                RungField.NAME: self.string(rung.target.name),
                RungField.TARGET: self.string(compact),
                RungField.NEEDS: self._needs(rung),
                RungField.RESIDENTS: self.offsets(list(map(self._resident, rung.residents))),
                RungField.DELEGATES: self.offsets(list(map(self._delegate, rung.delegates))),
            }
        )

    def _needs(self, rung: Rung) -> int:
        """Each feature goes in the slot of its name, so that none can be lost in silence."""
        features = rung.target.features
        given = {NeedsField[name.upper()]: v for name, v in vars(features).items() if v}
        conditions = self.offsets(list(map(self._condition, rung.conditions)))
        return self.table(
            {slot: self._field(value, slot in _WIDE_FIELDS) for slot, value in given.items()}
            | {NeedsField.CONDITIONS: conditions}
        )

    def _condition(self, condition: Condition) -> int:
        return self.table(
            {
                ConditionField.WHEN: self.offsets(list(map(self._pattern, condition.when))),
                ConditionField.NEEDS: self.offsets(list(map(self._pattern, condition.needs))),
                ConditionField.REASON: self.string(condition.reason),
            }
        )

    def _pattern(self, pattern: Pattern) -> int:
        given = pattern._asdict().items()
        return self.table({PatternField[name.upper()]: self._field(value) for name, value in given})

    def _field(
        self, value: int | str | Fragment | None, is_wide: bool = False
    ) -> int | Scalar | Struct:
        if isinstance(value, Fragment):
            return Struct(astuple(value))
        if isinstance(value, int):
            return Scalar("?" if isinstance(value, bool) else "Q" if is_wide else "I", value)
        return self.string(value) if value else 0

    def _resident(self, resident: Resident) -> int:
        return self.table(
            {
                ResidentField.KIND: Scalar("B", resident.buffer.kind),
                ResidentField.SIZE: Scalar("Q", resident.buffer.size),
                ResidentField.NAME: self.string(resident.buffer.name),
                ResidentField.DATA_KEY: self._field(resident.buffer.data_key),
                ResidentField.DATA_SIZE: Scalar("Q", resident.data_size),
                ResidentField.PREPACK: self.words(resident.prepack),
            }
        )

    def _delegate(self, delegate: Delegate) -> int:
        shared, variants = templates(list(delegate.tapes.values()))
        keys = [number for key in delegate.tapes for number in key]
        return self.table(
            {
                DelegateField.KEY_LENGTH: Scalar("I", len(keys) // len(variants)),
                DelegateField.KEYS: self.scalars("q", keys),
                DelegateField.VARIANTS: self.structs("II", variants),
                DelegateField.TEMPLATES: self.offsets(list(map(self._template, shared))),
                DelegateField.SIZES: self.string(delegate.sizes),
            }
        )

    def _template(self, template: Template) -> int:
        return self.table(
            {
                TemplateField.WORDS: self.words(template.words),
                TemplateField.HOLES: self.structs("II", template.holes),
                TemplateField.COLUMNS: Scalar("I", template.cells.shape[1]),
                TemplateField.CELLS: self.words(template.cells.tobytes()),
            }
        )

    def _method(self, method: Method) -> int:
        return self.table(
            {
                MethodField.NAME: self.string(method.name),
                MethodField.INPUTS: self.offsets(list(map(self._parameter, method.inputs))),
                MethodField.OUTPUTS: self.offsets(list(map(self._parameter, method.outputs))),
                MethodField.DELEGATE: Scalar("I", method.delegate),
                MethodField.OBSTACLE: self._field(method.obstacle),
            }
        )

    def _parameter(self, parameter: Parameter) -> int:
        return self.table(
            {
                ParameterField.NAME: self.string(parameter.name),
                ParameterField.DTYPE: Scalar("B", parameter.dtype),
                ParameterField.IS_NUMBER: Scalar("?", parameter.is_number),
                ParameterField.LEAST: self.scalars("q", parameter.least),
                ParameterField.MOST: self.scalars("q", parameter.most),
                ParameterField.PORT: Scalar("i", parameter.port, default=-1),
                ParameterField.SOURCE: Scalar("i", parameter.source, default=-1),
                ParameterField.TIES: self.structs("III", parameter.ties),
            }
        )
