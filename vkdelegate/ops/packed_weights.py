"""Matrices of quantized weights: their values, and the form in which kernels read them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from vkdelegate.format.dtypes import DType
from vkdelegate.format.packings import GROUP, INT5, MXFP4, Packing
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, as_expr, as_float, call, positions, where
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Tensor
from vkdelegate.kernels import mxfp4
from vkdelegate.kernels.projection import Matrix, chunk_length
from vkdelegate.ops.arguments import require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

CODE_TYPES = (DType.INT8, DType.UINT8, DType.INT4)


@dataclass(frozen=True)
class Dequantized:
    """The N by K matrix `result` is `(codes - zeros) * scales`, where those two are [N, groups].

    With a `packing`, the codes and the scales are as its operator takes them.
    """

    result: Tensor
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    packing: Packing | None = None

    @property
    def layout(self) -> Hashable:
        held = self.codes, self.scales, self.zeros
        return self.packing, *(None if t is None else (t.dtype, t.shape[1]) for t in held)

    @property
    def groups(self) -> int:
        if self.packing:
            return self.result.shape[1] // GROUP
        return 1 if self.scales is None else self.scales.shape[1]


@operator("vkdelegate::dequantize_int5", traits=Trait.TAKES_CODES)
def dequantize_int5(builder: Builder, codes: Tensor, scales: Tensor, dtype: DType) -> Tensor:
    """See backend/rounding.py."""
    require(
        (codes.rank, codes.dtype, scales.dtype) == (2, DType.INT8, DType.INT16)
        and codes.numel
        and codes.shape[1] % GROUP == 0
        and scales.shape == (codes.shape[0], codes.shape[1] // GROUP * 3),
        f"it takes a matrix of int8 codes, and three int16 for every {GROUP} of them",
    )
    rows = codes.shape[0]
    matrix = Dequantized(builder.empty(codes.shape, dtype), codes, scales, packing=INT5)
    return dequantized_rows(builder, matrix, Position(rows, 0, 3), [rows])


def dequantized_rows(builder: Builder, table: Dequantized, row: Expr, shape: list[int]) -> Tensor:
    """The rows of a quantized table. `row` has their `shape`, and then two dimensions of size 1."""
    group, column = positions((table.groups, table.result.shape[1] // table.groups))

    def read(held: Tensor | None, place: Expr | int) -> Expr:
        assert held is not None
        by_group = held.unflatten(1, (table.groups, held.shape[1] // table.groups))
        return builder.take(by_group, [row, group, as_expr(place)])

    value = _VALUES[table.packing](table, read, column)
    result = builder.compute(value, table.result.dtype, order=range(len(value.shape)))
    return builder.reshape(result, (*shape, table.result.shape[1]))


# Gives an element of a group's part of the codes, the scales or the zeros.
_Reader = Callable[[Tensor | None, Expr | int], Expr]


def _affine_value(table: Dequantized, read: _Reader, column: Expr) -> Expr:
    value = as_float(read(table.codes, column))
    if table.zeros is not None:
        value -= read(table.zeros, 0)
    return value if table.scales is None else value * read(table.scales, 0)


def _int5_value(table: Dequantized, read: _Reader, column: Expr) -> Expr:
    bit = call("shift_right", read(table.scales, column // 16), column & 15) & 1
    scale = call("as_bfloat16", read(table.scales, 2))
    return (read(table.codes, column) + bit * 0.5) * scale


def _mxfp4_value(table: Dequantized, read: _Reader, column: Expr) -> Expr:
    code = mxfp4.nibble(read(table.codes, column // 2), column & 1)
    return mxfp4.scaled(mxfp4.unit_value(code), read(table.scales, 0))


_VALUES = {None: _affine_value, INT5: _int5_value, MXFP4: _mxfp4_value}


def packed_matrix(builder: Builder, packing: Packing, codes: Tensor, scales: Tensor) -> Matrix:
    return Matrix(from_start(builder, codes), packing.codes, from_start(builder, scales))


def as_matrix(builder: Builder, source: Dequantized) -> tuple[Matrix | None, Tensor | None]:
    """What kernels can read, if anything, and the factors that their columns then lack."""
    codes, scales, stored = source.codes, source.scales, source.codes.storage.dtype
    if source.packing and scales is not None:
        is_packed = stored in (source.packing.codes, DType.UINT8)  # bytes hold two E2M1 codes
        return packed_matrix(builder, source.packing, codes, scales) if is_packed else None, None
    if stored not in CODE_TYPES or not codes.has_aligned_rows(chunk_length(stored)):
        return None, None
    if scales is None or (scales.shape[1] == 1 and source.zeros is None):
        return Matrix(codes, stored), None if scales is None else scales.select(1, 0)
    if codes.shape[1] // scales.shape[1] % chunk_length(stored) or not codes.is_contiguous:
        return None, None
    if source.zeros is None:
        return Matrix(codes, stored, from_start(builder, scales)), None
    return Matrix(codes, stored, builder.prepacked(_interleaved, scales, source.zeros)), None


def from_start(builder: Builder, tensor: Tensor) -> Tensor:
    """Dense, and at the start of its binding."""
    is_ready = tensor.is_contiguous and tensor.offset % BINDING_ALIGNMENT == 0
    return tensor if is_ready else builder.prepacked(Builder.copy, tensor)


def _interleaved(builder: Builder, scales: Tensor, zeros: Tensor) -> Tensor:
    pairs = where(Position(2) < 1, scales.unsqueeze(2), zeros.unsqueeze(2))
    return builder.compute(pairs, DType.FLOAT32, order=range(3))
