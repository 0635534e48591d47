"""Reads ExecuTorch's bundled programs (.bpte): a .pte together with test cases.

Slot numbers follow its `bundled_program_schema.fbs`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkdelegate.errors import FormatError
from vkdelegate.format import flatbuffer, pte
from vkdelegate.format.flatbuffer import Table
from vkdelegate.format.source import Source

_IDENTIFIER = b"BP08"
_VERSION = 2
_SCALAR_CODES = {2: "q", 3: "?", 4: "d"}


@dataclass(frozen=True)
class Item:
    value: Any  # a number, or an array with bfloat16 as its bits
    dtype: str = ""


@dataclass(frozen=True)
class TestCase:
    method: str
    inputs: list[Item]
    expected: list[Item]


def unpack(source: Source) -> list[TestCase] | None:
    """If `source` is a bundle, narrows it to the program inside and returns the test cases."""
    if bytes(source.data[4:6]) != _IDENTIFIER[:2]:
        return None
    root = flatbuffer.root(source.data, _IDENTIFIER, source.name)
    if (version := root.scalar(0, "I")) != _VERSION:
        raise FormatError(
            f"{source.name} has version {version} of the bundle format, and this release reads "
            f"version {_VERSION}. Upgrade vkdelegate, or bundle it again."
        )
    source.data = root.blob(2)
    return [
        TestCase(suite.string(0), *([*map(_item, case.tables(slot))] for slot in (0, 1)))
        for suite in root.tables(1)
        for case in suite.tables(1)
    ]


def _item(table: Table) -> Item:
    kind, body = table.scalar(0, "B"), table.required_table(1)
    if kind in _SCALAR_CODES:
        return Item(body.scalar(0, _SCALAR_CODES[kind], {3: False, 4: 0.0}.get(kind, 0)))
    if kind != 1:
        raise table.damaged(f"a test case has a value of unknown kind {kind}")
    code = body.scalar(0, "b")
    dtype = pte.SCALAR_TYPES.get(code, f"scalar type {code}")
    shape, data, dim_order = body.scalars(1, "i"), body.blob(2), body.scalars(3, "B")
    stored = pte.storage_type(dtype)
    try:
        elements = np.frombuffer(data, stored, math.prod(shape))
        if min(shape, default=0) < 0 or sorted(dim_order) != list(range(len(shape))):
            raise ValueError
        return Item(pte.arrange(elements, shape, dim_order), dtype)
    except (ValueError, OverflowError):
        raise table.damaged(
            f"a test case's tensor of {len(data)} bytes has a wrong shape"
        ) from None
