"""Element-wise expressions. They broadcast like tensors, and cost nothing until computed.

A value in an expression is either a float32 or a 64-bit integer; booleans are 0 and 1. Every
operation is a GLSL function in `glsl/chain/`, called `float_NAME` or `long_NAME`.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.glsl.module import load_module

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Expr | bool | int | float"


class Expr:
    __slots__ = ("arguments", "is_float", "shape")
    shape: Shape
    is_float: bool
    arguments: tuple[Expr, ...]

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return call("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("subtract", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return call("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("divide", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return call("floor_divide", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return call("remainder", self, other)

    def __neg__(self) -> Expr:
        return call("negate", self)

    def __lt__(self, other: Operand) -> Expr:
        return call("less", self, other)

    def __le__(self, other: Operand) -> Expr:
        return call("less_equal", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return call("less", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return call("less_equal", other, self)

    def __and__(self, other: Operand) -> Expr:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return call("or", self, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until it runs on the GPU")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr | int | float):
            raise TypeError('compare expressions with call("equal", ...), or else with `is`')
        return NotImplemented

    __hash__ = object.__hash__  # no two share one, so dictionaries never compare them
    __radd__ = __add__
    __rmul__ = __mul__


class Number(Expr):
    __slots__ = ("value",)

    def __init__(self, value: bool | int | float) -> None:
        self.shape, self.arguments, self.is_float = (), (), isinstance(value, float)
        self.value = value if self.is_float else int(value)


class Position(Expr):
    """Each element's index along `dim`, in an expression of this rank."""

    __slots__ = ("strides",)

    def __init__(self, size: int, dim: int = 0, rank: int = 1) -> None:
        trailing = rank - 1 - dim
        self.shape, self.arguments, self.is_float = (
            (1,) * dim + (size,) + (1,) * trailing,
            (),
            False,
        )
        self.strides = (0,) * dim + (1,) + (0,) * trailing


class FunctionCall(Expr):
    __slots__ = ("function",)

    def __init__(self, function: str, arguments: tuple[Expr, ...], is_float: bool) -> None:
        self.function, self.arguments, self.is_float = function, arguments, is_float
        self.shape = broadcast_shapes(argument.shape for argument in arguments)


def as_expr(operand: Operand) -> Expr:
    return operand if isinstance(operand, Expr) else Number(operand)


def as_float(operand: Operand) -> Expr:
    expr = as_expr(operand)
    if expr.is_float:
        return expr
    return (
        Number(float(expr.value))
        if isinstance(expr, Number)
        else FunctionCall("long_to_float", (expr,), True)
    )


def call(name: str, *operands: Operand) -> Expr:
    """Calls `long_NAME` if that exists and all operands are integers, else `float_NAME`."""
    arguments = [as_expr(operand) for operand in operands]
    function, returns_float, takes_float = _resolve(name, any(each.is_float for each in arguments))
    for index, wants_float in zip(range(len(arguments)), takes_float, strict=True):
        if wants_float:
            arguments[index] = as_float(arguments[index])
        elif arguments[index].is_float:
            raise UnsupportedError(f"{name} takes integers, and was given a float")
    return FunctionCall(function, tuple(arguments), returns_float)


@cache
def _resolve(name: str, has_float: bool) -> tuple[str, bool, tuple[bool, ...]]:
    module = load_module("pointwise")
    kinds = ("float", "long") if has_float else ("long", "float")
    function = next(
        (f"{kind}_{name}" for kind in kinds if f"{kind}_{name}" in module.functions), ""
    )
    if not function:
        raise LookupError(f"no GLSL function float_{name} or long_{name} is compiled in")
    returns, takes = module.signature(function)
    return function, returns == "float", tuple(kind == "float" for kind in takes)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    """Both sides are evaluated, so both must be safe to read."""
    return call("where", condition, if_true, if_false)


def clamp(value: Operand, low: Operand, high: Operand) -> Expr:
    return call("minimum", call("maximum", value, low), high)


def positions(shape: Shape) -> list[Expr]:
    """The index of every element of `shape`, one expression per dimension."""
    return [Position(size, dim, len(shape)) for dim, size in enumerate(shape)]


def cast(operand: Operand, dtype: DType) -> Expr:
    """The value that `operand` becomes when PyTorch converts it to `dtype`."""
    expr = as_expr(operand)
    if getattr(expr, "dtype", None) is dtype:
        return expr
    if dtype.is_composite:
        raise UnsupportedError(f"the GPU does not run it on {dtype}")
    if dtype is DType.BOOL:
        return call("not_equal", expr, 0)
    if dtype.is_float:
        return as_float(expr) if dtype is DType.FLOAT32 else call(f"round_to_{dtype}", expr)
    whole = call("to_long", expr) if expr.is_float else expr
    return whole if dtype is DType.INT64 else call(f"wrap_to_{dtype}", whole)


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if not result:
            result = shape
        elif shape and shape != result:
            rank = max(len(shape), len(result))
            pairs = list(
                zip(
                    (1,) * (rank - len(result)) + result,
                    (1,) * (rank - len(shape)) + shape,
                    strict=True,
                )
            )
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise UnsupportedError(f"shapes {result} and {shape} do not broadcast")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result
