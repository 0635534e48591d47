"""Element types."""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

HALF_MAX = 65504.0  # the largest finite float16


class DType(IntEnum):
    """An element type. The numbers are stored in files and are known to `glsl/lib/types.glsl`."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT64 = 3
    INT32 = 4
    INT16 = 5
    INT8 = 6
    UINT8 = 7
    BOOL = 8
    # Packed types only say how a constant is stored: two to a byte, the low nibble first.
    INT4 = 9
    FLOAT4_E2M1 = 10
    # Composite types are unknown to shaders, which see lanes of another type.
    FLOAT64 = 11
    COMPLEX64 = 12
    COMPLEX128 = 13

    def __str__(self) -> str:
        return self.name.lower()

    @cached_property
    def bits(self) -> int:
        return _BITS[self]

    @cached_property
    def is_float(self) -> bool:
        """Whether shaders read it as a float32, as they do not a float64."""
        return self in _FLOATS

    @cached_property
    def is_composite(self) -> bool:
        return self.is_complex or self.is_double

    @cached_property
    def is_complex(self) -> bool:
        return self in (DType.COMPLEX64, DType.COMPLEX128)

    @cached_property
    def is_double(self) -> bool:
        return self in (DType.FLOAT64, DType.COMPLEX128)

    @cached_property
    def part(self) -> DType:
        """The type of a real part."""
        return DType.FLOAT64 if self.is_double else DType.FLOAT32 if self.is_complex else self

    @cached_property
    def lane(self) -> DType:
        """What it is stored as: float64 as its bits, and a complex number as its two parts."""
        return DType.INT64 if self.is_double else self.part

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that holds these elements. NumPy has no bfloat16: that is raw bits."""
        return np.dtype("uint16" if self is DType.BFLOAT16 else str(self))

    def byte_size(self, count: int) -> int:
        return (count * _BITS[self] + 7) // 8


_BITS = (32, 16, 16, 64, 32, 16, 8, 8, 8, 4, 4, 64, 64, 128)
_FLOATS = frozenset({DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT4_E2M1})
