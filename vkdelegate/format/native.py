"""What `native=` adds to a file, as plain data. `native.fbs` says what the fields mean."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from vkdelegate.format.device_needs import Condition
from vkdelegate.format.dtypes import DType
from vkdelegate.format.executable import BufferSpec, PipelineSpec
from vkdelegate.format.target import Target

Key = tuple[int, ...]  # the sizes of each input in turn, or the bits of a number


class Resident(NamedTuple):
    buffer: BufferSpec
    data_size: int
    prepack: bytes  # a tape


@dataclass
class Delegate:
    sizes: str
    tapes: dict[Key, bytes] = field(default_factory=dict)


@dataclass
class Rung:
    target: Target
    conditions: tuple[Condition, ...]
    residents: list[Resident] = field(default_factory=list)
    delegates: list[Delegate] = field(default_factory=list)


class Parameter(NamedTuple):
    name: str
    dtype: DType
    is_number: bool = False
    least: tuple[int, ...] = ()
    most: tuple[int, ...] = ()
    port: int = -1
    source: int = -1
    ties: tuple[tuple[int, int, int], ...] = ()  # an axis, its symbol and its step


class Method(NamedTuple):
    name: str
    inputs: tuple[Parameter, ...] = ()
    outputs: tuple[Parameter, ...] = ()
    delegate: int = 0
    obstacle: str = ""


@dataclass
class Library:
    rungs: list[Rung] = field(default_factory=list)
    # Each with its index, in that order.
    pipelines: dict[PipelineSpec, int] = field(default_factory=dict)
    messages: dict[str, int] = field(default_factory=dict)
    methods: list[Method] = field(default_factory=list)
    version: int = 1  # the oldest that can hold it
