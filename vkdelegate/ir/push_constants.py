"""Kernel parameters, matched by name against the shader's own push-constant block."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

from vkdelegate.errors import UnsupportedError
from vkdelegate.glsl.module import PUSH_CONSTANT_BYTES, Module
from vkdelegate.ir.tensor import Tensor

Literal: TypeAlias = "int | float | Sequence[int] | Sequence[float]"

_FORMATS = {"float": "f", "int": "i", "uint": "I"}


class PushConstantDataInfo(NamedTuple):
    """A literal, or a live reference to a tensor's `shape`, `strides`, `numel` or `window_offset`.

    A reference is read when the block is packed, by which time storage types are settled.
    """

    name: str
    source: Literal | Tensor
    attribute: str = ""

    @property
    def value(self) -> Literal:
        value: Literal = (
            getattr(self.source, self.attribute) if isinstance(self.source, Tensor) else self.source
        )
        return value


def pushed(**literals: Literal) -> list[PushConstantDataInfo]:
    return [PushConstantDataInfo(name, value) for name, value in literals.items()]


def pack(module: Module, infos: Sequence[PushConstantDataInfo]) -> bytes:
    """The bytes of the module's block. A field that is missing, extra or mistyped is an error."""
    given = {info.name: info.value for info in infos}
    if given.keys() != module.fields.keys() or len(given) != len(infos):
        raise TypeError(
            f"{module.name} declares the push constants {sorted(module.fields)}, "
            f"but was given {sorted(info.name for info in infos)}"
        )
    if module.push_constant_bytes > PUSH_CONSTANT_BYTES:
        raise TypeError(f"{module.name}'s push constants exceed {PUSH_CONSTANT_BYTES} bytes")
    block = bytearray(PUSH_CONSTANT_BYTES)
    for name, (offset, scalar, length) in module.fields.items():
        value = given[name]
        items = (value,) if isinstance(value, (int, float)) else value
        given_length = len(items) if items is value else None
        if given_length != length or isinstance(items[0], float) != (scalar == "float"):
            declared = f"{scalar}[{length}]" if length else scalar
            raise TypeError(f"{module.name} declares {name} as {declared}, but was given {value}")
        try:
            _packer(scalar, length)(block, offset, *items)
        except (struct.error, OverflowError):
            raise UnsupportedError(f"{name} is {value}, which does not fit in 32 bits") from None
    return bytes(block)


@cache
def _packer(scalar: str, length: int | None) -> Callable[..., None]:
    return struct.Struct(f"={length or 1}{_FORMATS[scalar]}").pack_into
