"""Element-wise calls, and those that make a tensor from numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Position
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import Bounded, Number, Padded, Size, Unread, cut, holds_unread, operand
from vkdelegate.ops.bounded.numbers import calculate, ensure_that
from vkdelegate.ops.bounded.padding import broadcast, extents, filled, fitted, room_for, sizes_of
from vkdelegate.ops.bounded.table import FAMILY_RULES, RULES, Plain, only_if, rule


def _as_operand(argument: Any) -> Any:
    if isinstance(argument, Unread):
        only_if(argument.tensor.is_float or not argument.is_rounded)
        return argument.tensor
    return argument


def _each(builder: Builder, plain: Plain, arguments: Sequence[Any], fills: bool = False) -> Any:
    tensors = {at: each for at, each in enumerate(arguments) if isinstance(each, Tensor | Padded)}
    shape = broadcast([extents(Padded.of(each)) for each in tensors.values()])
    given = list(map(_as_operand, arguments))
    for at, each in tensors.items():
        x = fitted(builder, each, shape)
        given[at] = filled(builder, x, 1) if fills else x.tensor
    results = plain(*given)
    if isinstance(results, Tensor):
        return cut(results, sizes_of(shape))
    return [cut(each, sizes_of(shape)) for each in results]


@rule("_to_copy", "copy", "hardtanh", "scalar_tensor", "full_like", "fill.Scalar", "fill.Tensor")
@rule("ones_like", "zeros_like", "empty_like")
def of_operands(builder: Builder, plain: Plain, *arguments: Any) -> Any:
    """Its lowering takes a tensor of rank 0 for any number."""
    return _each(builder, plain, arguments)


@rule("complex", "polar", "angle", "_conj", "_conj_copy", "_conj_physical")
def of_tensors(builder: Builder, plain: Plain, *arguments: Any) -> Any:
    only_if(not any(isinstance(each, Unread) for each in arguments))
    return _each(builder, plain, arguments)


@rule("div.Tensor_mode", "div.Scalar_mode", "floor_divide", "floor_divide.Scalar")
@rule("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
@rule("fmod.Tensor", "fmod.Scalar")
def over_ones(builder: Builder, plain: Plain, *arguments: Any) -> Any:
    """The padding is ones, since a zero there would be a fault."""
    return _each(builder, plain, arguments, fills=True)


FAMILY_RULES.update(dict.fromkeys(("arithmetic", "logic"), of_operands))
FAMILY_RULES.update(dict.fromkeys(("activations", "unary", "special"), of_tensors))


@rule("full", "ones", "zeros", "empty.memory_format")
def full(builder: Builder, plain: Plain, sizes: Sequence[Size], *rest: Any) -> Bounded:
    shape = tuple(room_for(builder, size) if isinstance(size, Unread) else size for size in sizes)
    return cut(plain(shape, *map(_as_operand, rest)), sizes)


@rule("new_full", "new_ones", "new_zeros", "new_empty")
def new_full(builder: Builder, plain: Plain, x: Bounded, *rest: Any) -> Bounded:
    return full(builder, lambda *given: plain(Padded.of(x).tensor, *given), *rest)


@rule("empty_strided", "empty_permuted")
def empty_in_layout(
    builder: Builder, plain: Plain, sizes: Sequence[Size], layout: object, *rest: Any
) -> Bounded:
    return full(builder, plain, sizes, None, *rest)


@rule("arange.start_step")
def arange(
    builder: Builder, plain: Plain, start: Number, end: Number, step: int, *rest: Any
) -> Bounded:
    for each in (start, end):
        only_if(each.tensor.dtype is DType.INT64 if isinstance(each, Unread) else type(each) is int)
    only_if(not holds_unread(step) and type(step) is int and step > 0)
    ensure_that(builder, "le", start, end, "a range ends before it starts")
    distance = calculate(builder, "add", calculate(builder, "sub", end, start), step - 1)
    size = calculate(builder, "max", calculate(builder, "floordiv", distance, step), 0)
    values = Position(room_for(builder, size)) * step + operand(start)
    return cut(builder.compute(values, DType.INT64 if rest[0] is None else rest[0]), [size])


RULES["aten.arange.start"] = lambda b, plain, x, y, *rest: arange(b, plain, x, y, 1, *rest)
RULES["aten.arange"] = lambda builder, plain, end, *rest: arange(builder, plain, 0, end, 1, *rest)
