"""The functions of chains, for float64 too. A formula that uses them serves both precisions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf, log
from typing import Any, TypeAlias

from vkdelegate.ir import expr
from vkdelegate.ir.expr import Expr
from vkdelegate.kernels.float64 import MAGNITUDE, SIGN, Double, Operation

Real: TypeAlias = Any  # an `Expr`, a `Double` or a number


def call(name: str, *operands: Real) -> Real:
    double = next((each for each in operands if isinstance(each, Double)), None)
    if double is None:
        return expr.call(name, *operands)
    return FUNCTIONS[name](*map(double.like, operands))


def where(condition: Expr, if_true: Real, if_false: Real) -> Real:
    double = next((each for each in (if_true, if_false) if isinstance(each, Double)), None)
    if double is None:
        return expr.where(condition, if_true, if_false)
    bits = (double.like(each).bits for each in (if_true, if_false))
    return Double(double.builder, expr.where(condition, *bits))


def _in_kernel(operation: Operation, x: Double, other: Double | None = None) -> Double:
    return x.apply(operation, other)


def _copysign(size: Double, signed: Double) -> Double:
    return Double(size.builder, size.bits & MAGNITUDE | signed.bits & SIGN)


def _other_leg(x: Double) -> Real:
    return call("sqrt", (1 - x) * (1 + x))


def _asinh(x: Double) -> Real:
    size = call("abs", x)
    near = call("log1p", size + size * (size / (1 + call("hypot", size, 1))))
    return _copysign(where(size > 1e150, call("log", size) + log(2), near), x)


def _opposes(rest: Double, divisor: Double) -> Expr:
    return call("not_equal", rest, 0) & (expr.call("xor", rest.bits, divisor.bits) < 0)  # type: ignore[no-any-return]


def _remainder(a: Double, b: Double) -> Real:
    rest = call("fmod", a, b)
    return where(_opposes(rest, b), rest + b, rest)


def _floor_divide(a: Double, b: Double) -> Real:
    rest, quotient = call("fmod", a, b), a / b
    whole = call("round", (a - rest) / b) - where(_opposes(rest, b), a.like(1), 0)
    return where(call("equal", b, 0), quotient, _copysign(whole, quotient))


_IN_KERNEL = "fmod pow atan2 hypot sqrt exp expm1 log log1p sin cos tanh round trunc floor ceil"

FUNCTIONS: dict[str, Callable[..., Real]] = {
    **{name: partial(_in_kernel, Operation[name.upper()]) for name in _IN_KERNEL.split()},
    "abs": lambda x: Double(x.builder, x.bits & MAGNITUDE),
    "sign": lambda x: where(x > 0, x.like(1), where(x < 0, x.like(-1), 0)),
    "copysign": _copysign,
    "isnan": lambda x: x.is_nan,
    "isinf": lambda x: call("equal", call("abs", x), inf),
    "signbit": lambda x: x.bits < 0,
    "equal": lambda a, b: a.compare("equal", b),
    "not_equal": lambda a, b: 1 - a.compare("equal", b),
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a.compare("less_equal", b),
    "minimum": lambda a, b: where((b < a) | b.is_nan, b, a),
    "maximum": lambda a, b: where((a < b) | b.is_nan, b, a),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "exp2": lambda x: call("pow", 2, x),
    "log2": lambda x: _nearest_whole(call("log", x) / log(2), 2, x),
    "log10": lambda x: _nearest_whole(call("log", x) / log(10), 10, x),
    "sigmoid": lambda x: 1 / (1 + call("exp", -x)),
    "tan": lambda x: call("sin", x) / call("cos", x),
    "sinh": lambda x: (call("expm1", x) - call("expm1", -x)) * 0.5,
    "cosh": lambda x: (call("exp", x) + call("exp", -x)) * 0.5,
    "atan": lambda x: call("atan2", x, 1),
    "asin": lambda x: call("atan2", x, _other_leg(x)),
    "acos": lambda x: call("atan2", _other_leg(x), x),
    "asinh": _asinh,
    "acosh": lambda x: _asinh(call("sqrt", x - 1) * call("sqrt", x + 1)),
    "atanh": lambda x: (call("log1p", x) - call("log1p", -x)) * 0.5,
}


def _nearest_whole(logarithm: Double, base: int, x: Double) -> Real:
    """The logarithm of a power of the base must be whole, since `floor` often follows."""
    whole = call("round", logarithm)
    return where(call("equal", call("pow", base, whole), x), whole, logarithm)
