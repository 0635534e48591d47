"""Arithmetic on two operands, each a tensor or a number."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Number, Operand, as_expr, as_float, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import require
from vkdelegate.ops.promotion import Scalar, floating, for_arithmetic, result_type
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_Formula = Callable[[Expr, Expr], Expr]


def quotient(dividend: Operand, divisor: Operand) -> Expr:
    """Rounded as on a CPU, where `/` on expressions may be a few ulp off."""
    divisor = as_expr(divisor)
    if isinstance(divisor, Number):
        fraction, exponent = math.frexp(divisor.value)
        if abs(fraction) == 0.5 and abs(exponent) < 126:
            return as_float(dividend) * (1 / divisor.value)
    return call("true_divide", dividend, divisor)


def power(base: Operand, exponent: Operand) -> Expr:
    base, exponent = as_expr(base), as_expr(exponent)
    if isinstance(exponent, Number) and exponent.value in _POWERS:
        return _POWERS[exponent.value](base)
    return call("pow", base, exponent)


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: call("sqrt", x),
    -0.5: lambda x: call("rsqrt", x),
    -1: lambda x: quotient(1, x),
    -2: lambda x: quotient(1, x * x),
}


def _ignoring_nan(name: str, a: Expr, b: Expr) -> Expr:
    both = call(name, a, b)
    return where(call("isnan", a), b, where(call("isnan", b), a, both)) if a.is_float else both


def logaddexp(a: Expr, b: Expr) -> Expr:
    gap = where(call("equal", a, b), 0.0, call("abs", a - b))  # equal infinities have no difference
    return call("maximum", a, b) + call("log1p", call("exp", -gap))


# Each formula, with whether it makes floats of integers, and its traits.
_BINARY: dict[str, tuple[_Formula, bool, Trait]] = {
    "mul.Tensor mul.Scalar": (Expr.__mul__, False, Trait.NONE),
    "div.Tensor div.Scalar": (quotient, True, Trait.DIVIDES),
    "minimum": (partial(call, "minimum"), False, Trait.NONE),
    "maximum": (partial(call, "maximum"), False, Trait.NONE),
    "fmin": (partial(_ignoring_nan, "minimum"), False, Trait.NONE),
    "fmax": (partial(_ignoring_nan, "maximum"), False, Trait.NONE),
    "atan2": (partial(call, "atan2"), True, Trait.BOUNDED),
    "hypot": (partial(call, "hypot"), False, Trait.NEVER_NEGATIVE),
    "copysign.Tensor copysign.Scalar": (partial(call, "copysign"), True, Trait.NONE),
    "logaddexp": (logaddexp, True, Trait.NONE),
}


def _operands(a: Scalar, b: Scalar, dtype: DType) -> tuple[Expr, Expr]:
    return as_expr(for_arithmetic(a, dtype)), as_expr(for_arithmetic(b, dtype))


def _binary(formula: _Formula, makes_floats: bool) -> Callable[[Builder, Scalar, Scalar], Tensor]:
    def lower(builder: Builder, a: Scalar, b: Scalar) -> Tensor:
        dtype = floating(result_type(a, b)) if makes_floats else result_type(a, b)
        return builder.compute(formula(*_operands(a, b, dtype)), dtype)

    return lower


for _names, (_formula, _makes_floats, _traits) in _BINARY.items():
    operator(*_names.split(), traits=_traits)(_binary(_formula, _makes_floats))


def _scaled(value: Expr, alpha: Scalar) -> Expr:
    return value if not isinstance(alpha, Tensor) and alpha == 1 else value * alpha


@operator("add.Tensor", "add.Scalar")
def add(builder: Builder, a: Scalar, b: Scalar, alpha: Scalar) -> Tensor:
    dtype = result_type(a, b)
    first, second = _operands(a, b, dtype)
    return builder.compute(first + _scaled(second, alpha), dtype)


@operator("sub.Tensor", "sub.Scalar")
def subtract(builder: Builder, a: Scalar, b: Scalar, alpha: Scalar) -> Tensor:
    dtype = result_type(a, b)
    first, second = _operands(a, b, dtype)
    return builder.compute(first - _scaled(second, alpha), dtype)


@operator("rsub.Tensor", "rsub.Scalar")
def subtract_from(builder: Builder, a: Scalar, b: Scalar, alpha: Scalar) -> Tensor:
    return subtract(builder, b, a, alpha)


@operator("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def raise_to(builder: Builder, base: Scalar, exponent: Scalar) -> Tensor:
    dtype = result_type(base, exponent)
    if isinstance(exponent, Tensor):
        return builder.compute(power(*_operands(base, exponent, dtype)), dtype)
    require(dtype.is_float or exponent >= 0, "integers have no negative powers")
    return builder.compute(power(for_arithmetic(base, dtype), exponent), dtype)


def _divide_whole(builder: Builder, function: str, a: Scalar, b: Scalar) -> Tensor:
    dtype = result_type(a, b)
    dividend, divisor = _operands(a, b, dtype)
    if not dtype.is_float and not (isinstance(divisor, Number) and divisor.value):
        is_valid = call("not_equal", divisor, 0)
        divisor = builder.checked(divisor, is_valid, "an integer was divided by zero")
    return builder.compute(call(function, dividend, divisor), dtype)


@operator("div.Tensor_mode", "div.Scalar_mode", traits=Trait.MAGNIFIES)
def divide(builder: Builder, a: Scalar, b: Scalar, rounding: str | None) -> Tensor:
    if rounding is None:
        return _binary(quotient, True)(builder, a, b)
    require(rounding in ("floor", "trunc"), f"{rounding!r} is not a rounding mode")
    return _divide_whole(builder, f"{rounding}_divide", a, b)


@operator("floor_divide", "floor_divide.Scalar", traits=Trait.MAGNIFIES)
def floor_divide(builder: Builder, a: Scalar, b: Scalar) -> Tensor:
    return _divide_whole(builder, "floor_divide", a, b)


@operator("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor", traits=Trait.MAGNIFIES)
def remainder(builder: Builder, a: Scalar, b: Scalar) -> Tensor:
    return _divide_whole(builder, "remainder", a, b)


@operator("fmod.Tensor", "fmod.Scalar", traits=Trait.MAGNIFIES)
def fmod(builder: Builder, a: Scalar, b: Scalar) -> Tensor:
    return _divide_whole(builder, "fmod", a, b)
