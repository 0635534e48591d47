"""float64 in software. Its values are their bits as int64, and its arithmetic is a kernel."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from enum import IntEnum
from math import inf, prod
from typing import TypeAlias

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import Chain, sink_into
from vkdelegate.ir.expr import Expr, Number, Operand, Position, as_expr, call, cast, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import group_size

# The numbers of glsl/float64.comp.
Operation = IntEnum(
    "Operation",
    "SUM PRODUCT DOT DIVIDE FMOD POW ATAN2 HYPOT SQRT EXP EXPM1 LOG LOG1P SIN COS TANH "
    "ROUND TRUNC FLOOR CEIL FROM_FLOAT FROM_LONG TO_FLOAT TO_LONG",
    start=0,
)

Convertible: TypeAlias = "Double | Operand"

SIGN, MAGNITUDE = -(1 << 63), (1 << 63) - 1
_POWERS = "POW", "HYPOT", "SQRT", "EXP", "EXPM1", "LOG", "LOG1P", "TANH"
_SHADERS = dict.fromkeys(_POWERS, "float64.powers")
_SHADERS |= dict.fromkeys(("SIN", "COS", "ATAN2"), "float64.angles")
_MOST_TERMS = 64  # that one invocation adds up
_FLOPS_PER_OPERAND = 1000  # about what its integer arithmetic is worth


def bits_of(number: float) -> int:
    bits: int = struct.unpack("<q", struct.pack("<d", number))[0]
    return bits


class Double:
    """A float64 with the operators of an `Expr`. Only signs and comparisons stay expressions."""

    def __init__(self, builder: Builder, bits: Operand) -> None:
        self.builder, self.bits = builder, as_expr(bits)

    @classmethod
    def of(cls, builder: Builder, value: Convertible) -> Double:
        if isinstance(value, Double):
            return value
        if not isinstance(value, Expr):
            return cls(builder, bits_of(value))
        if isinstance(value, Tensor) and value.dtype is DType.FLOAT64:
            return cls(builder, value.lanes)
        operation = Operation.FROM_FLOAT if value.is_float else Operation.FROM_LONG
        return cls(builder, _launch(builder, operation, value, ()))

    def to(self, dtype: DType) -> Tensor:
        builder, bits = self.builder, self.bits
        if dtype is DType.FLOAT64:
            stored = bits if isinstance(bits, Tensor) else builder.compute(bits, DType.INT64)
            return Tensor.from_lanes(stored, dtype)
        if dtype is DType.BOOL:
            return builder.compute(bits & MAGNITUDE, dtype)
        operation = Operation.TO_FLOAT if dtype.is_float else Operation.TO_LONG
        result = _launch(builder, operation, bits, ())
        return result if result.dtype is dtype else builder.compute(cast(result, dtype), dtype)

    def apply(self, operation: Operation, other: Convertible | None = None) -> Double:
        builder = self.builder
        if other is None:
            return Double(builder, _launch(builder, operation, self.bits, ()))
        operands = _side_by_side(builder, self.bits, self.like(other).bits)
        return Double(builder, _launch(builder, operation, operands, [len(operands.shape) - 1]))

    def reduce(self, dims: Sequence[int], operation: Operation = Operation.SUM) -> Double:
        """The sum or the product over `dims`, which keep size 1."""
        kept = [1 if dim in dims else size for dim, size in enumerate(self.bits.shape)]
        total = _launch(self.builder, operation, self.bits, dims)
        return Double(self.builder, self.builder.reshape(total, kept))

    def dot(self, other: Double) -> Double:
        """The sum of products over the last dimension."""
        factors = _side_by_side(self.builder, self.bits, other.bits)
        rank = len(factors.shape)
        total = _launch(self.builder, Operation.DOT, factors, [rank - 2, rank - 1])
        return Double(self.builder, total)

    def like(self, value: Convertible) -> Double:
        return Double.of(self.builder, value)

    @property
    def is_nan(self) -> Expr:
        return (self.bits & MAGNITUDE) > bits_of(inf)

    @property
    def key(self) -> Expr:
        """Integers that compare as the numbers do, NaN aside."""
        return where(self.bits < 0, -(self.bits & MAGNITUDE), self.bits)

    def compare(self, function: str, other: Convertible) -> Expr:
        other = self.like(other)
        return where(self.is_nan | other.is_nan, 0, call(function, self.key, other.key))

    def __add__(self, other: Convertible) -> Double:
        return self.apply(Operation.SUM, other)

    def __sub__(self, other: Convertible) -> Double:
        return self + -self.like(other)

    def __rsub__(self, other: Convertible) -> Double:
        return -self + other

    def __mul__(self, other: Convertible) -> Double:
        return self.apply(Operation.PRODUCT, other)

    def __truediv__(self, other: Convertible) -> Double:
        return self.apply(Operation.DIVIDE, other)

    def __rtruediv__(self, other: Convertible) -> Double:
        return self.like(other) / self

    def __neg__(self) -> Double:
        bits = self.bits
        flipped = int(bits.value) ^ SIGN if isinstance(bits, Number) else call("xor", bits, SIGN)
        return Double(self.builder, flipped)

    def __lt__(self, other: Convertible) -> Expr:
        return self.compare("less", other)

    def __gt__(self, other: Convertible) -> Expr:
        return self.like(other) < self

    __radd__ = __add__
    __rmul__ = __mul__


def _side_by_side(builder: Builder, first: Expr, second: Expr) -> Expr:
    def column(value: Expr) -> Expr:
        if not value.shape:
            return value
        stored = value if isinstance(value, Tensor) else builder.compute(value, DType.INT64)
        return stored.unsqueeze(-1)

    return where(Position(2), column(second), column(first))


def _launch(builder: Builder, operation: Operation, value: Expr, dims: Sequence[int]) -> Tensor:
    """Takes the operands of each result from `dims`, which the result lacks."""
    kept = [dim for dim in range(len(value.shape)) if dim not in dims]
    shape = [value.shape[dim] for dim in kept]
    if not prod(value.shape[dim] for dim in dims):
        return builder.compute(bits_of(operation is Operation.PRODUCT), DType.INT64, shape)
    source = builder.source(value, value.shape, 0).permuted([*kept, *dims], len(kept))
    return _fold(builder, operation, source)


def _fold(builder: Builder, operation: Operation, source: Chain) -> Tensor:
    rank, is_float = source.row_rank, operation is Operation.TO_FLOAT
    shape, parts = source.shape[:rank], ceil_div(source.columns, _MOST_TERMS)
    if source.rows and builder.oversized_view(source.permuted(range(rank, len(source.shape)), 0)):
        dim = max(range(rank, len(source.shape)), key=source.shape.__getitem__)
        totals = builder.empty((*shape, 2), DType.INT64)
        for at, span in enumerate(halves(source.shape[dim])):
            half = _fold(builder, operation, source.narrowed(dim, *span))
            builder.write(totals.select(-1, at), half)
    else:
        totals = builder.empty((*shape, parts), DType.FLOAT32 if is_float else DType.INT64)
        size, sink = group_size(builder.features), sink_into(totals, rank + 1, is_float)
        for piece, target in builder.pieces(rank, source, sink) if totals.numel else ():
            builder.add(
                Step(
                    _SHADERS.get(operation.name, "float64"),
                    ceil_div(target.rows, size),
                    {"GROUP_SIZE": size, "OPERATION": operation},
                    pushed(rows=piece.rows, columns=piece.columns, parts=parts),
                    source=piece,
                    sink=target,
                    variant=operation.name.lower(),
                    flops=piece.rows * piece.columns * _FLOPS_PER_OPERAND,
                )
            )
    if totals.shape[-1] == 1:
        return totals.select(-1, 0)
    return _launch(
        builder, Operation.SUM if operation is Operation.DOT else operation, totals, [rank]
    )
