"""Says what a file's libraries hold. Python never runs them: their SPIR-V is code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vkdelegate.errors import plain
from vkdelegate.format import flatbuffer
from vkdelegate.format import native_layout as layout
from vkdelegate.format.blob_reader import checked_body
from vkdelegate.format.native_layout import DelegateField, LibraryField, MethodField, RungField

_WHAT = "The file's native code"


class MethodSummary(NamedTuple):
    sizes: str
    obstacle: str


class Summary(NamedTuple):
    byte_size: int
    targets: list[str]
    methods: dict[str, MethodSummary]


def summaries(named_data: Mapping[str, memoryview]) -> Iterator[Summary]:
    """There is one, unless the methods were lowered apart or without `native`."""
    for key in named_data:
        if key.startswith(layout.KEY_PREFIX):
            yield _summary(named_data[key])


def _summary(data: memoryview) -> Summary:
    body = checked_body(data, layout.MAGIC, layout.VERSION, _WHAT)
    root = flatbuffer.root(body, layout.IDENTIFIER, _WHAT)
    rungs = root.tables(LibraryField.RUNGS)
    delegates = rungs[0].tables(RungField.DELEGATES) if rungs else []
    methods = {}
    for method in root.tables(LibraryField.METHODS):
        if (index := method.scalar(MethodField.DELEGATE, "I")) >= len(delegates):
            raise root.damaged("a method has no delegate")
        methods[method.string(MethodField.NAME)] = MethodSummary(
            plain(delegates[index].string(DelegateField.SIZES)),
            plain(method.string(MethodField.OBSTACLE)),
        )
    return Summary(len(data), [plain(rung.string(RungField.NAME)) for rung in rungs], methods)
