"""Special functions. They are rare, so they are composed from others instead of written in GLSL."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, as_expr, as_float, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.promotion import floating
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_WINITZKI = 0.147
_STIRLING_FROM = 4  # smaller arguments are first raised by this much
_LOG_GAMMA_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240)
_BESSEL_ASYMPTOTIC_FROM = 10
_BESSEL_POWER_SERIES = [1 / math.factorial(k) ** 2 for k in range(17)]
_BESSEL_ASYMPTOTIC_SERIES = [
    math.comb(2 * k, k) ** 2 * math.factorial(k) / 32**k for k in range(10)
]


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    first, *rest = coefficients
    return first + x * _polynomial(x, rest) if rest else as_expr(first)


def _erfinv(x: Expr) -> Expr:
    """Winitzki's approximation, refined by Halley's method."""
    size = call("abs", x)
    depth = -call("log1p", -(size * size))
    middle = 2 / (math.pi * _WINITZKI) - depth * 0.5
    ratio = depth * (1 / _WINITZKI)
    y = call("sqrt", ratio / (call("sqrt", middle * middle + ratio) + middle))
    for _ in range(2):
        excess = where(size < 0.5, call("erf", y) - size, (1 - size) - call("erfc", y))
        step = excess * call("exp", y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return call("copysign", where(size < 1, y, where(size <= 1, math.inf, math.nan)), x)


def _angle_from_whole(x: Expr) -> Expr:
    return (x - call("round", x)) * math.pi


def _lgamma(x: Expr) -> Expr:
    """Stirling's series, with Euler's reflection below zero."""
    size = call("abs", x)
    is_small = size < _STIRLING_FROM
    z = where(is_small, size + _STIRLING_FROM, size)
    factors = math.prod((size + at for at in range(1, _STIRLING_FROM)), start=size)
    value = (z - 0.5) * (call("log", z) - 1) + (math.log(2 * math.pi) - 1) / 2
    value += _polynomial(1 / (z * z), _LOG_GAMMA_SERIES) / z
    value -= where(is_small, call("log", factors), 0.0)
    value = where(call("equal", size, 1) | call("equal", size, 2), 0.0, value)
    sine = call("abs", call("sin", _angle_from_whole(x)))
    reflected = math.log(math.pi) - call("log", sine) - call("log", size) - value
    is_pole = (x <= 0) & call("equal", x, call("round", x))
    return where(is_pole | call("isinf", x), math.inf, where(x < 0, reflected, value))


def _digamma(x: Expr) -> Expr:
    """The derivative of `_lgamma`'s terms."""
    start = where(x < 0, 1 - x, x)
    z = start + _STIRLING_FROM
    inverse_square = 1 / (z * z)
    value = call("log", z) - 0.5 / z - inverse_square * _polynomial(inverse_square, _DIGAMMA_SERIES)
    for at in reversed(range(1, _STIRLING_FROM)):
        value -= 1 / (start + at)
    value -= call("true_divide", 1, start)
    angle = _angle_from_whole(x)
    reflected = where(call("equal", angle, 0), math.nan, value - math.pi / call("tan", angle))
    return where(x < 0, reflected, value)


def _bessel_series(size: Expr) -> tuple[Expr, Expr]:
    """I0 of a small argument, and I0 of a large one divided by its exponential."""
    small = _polynomial(size * size * 0.25, _BESSEL_POWER_SERIES)
    large = _polynomial(1 / size, _BESSEL_ASYMPTOTIC_SERIES) / math.sqrt(2 * math.pi)
    return small, large * call("rsqrt", size)


def _i0(x: Expr) -> Expr:
    """As in PyTorch, it overflows where the exponential does, and is NaN at infinity."""
    size = call("abs", x)
    small, large = _bessel_series(size)
    return where(size < _BESSEL_ASYMPTOTIC_FROM, small, large * call("exp", size))


def _i0e(x: Expr) -> Expr:
    size = call("abs", x)
    small, large = _bessel_series(size)
    return where(size < _BESSEL_ASYMPTOTIC_FROM, small * call("exp", -size), large)


def _register(name: str, formula: Callable[[Expr], Expr], traits: Trait) -> None:
    @operator(name, traits=traits)
    def lower(builder: Builder, x: Tensor) -> Tensor:
        return builder.compute(formula(as_float(x)), floating(x.dtype))


_register("erfinv", _erfinv, Trait.POLE)
_register("lgamma", _lgamma, Trait.POLE)
_register("digamma", _digamma, Trait.POLE)
_register("i0", _i0, Trait.GROWS | Trait.NEVER_NEGATIVE)
_register("special_i0e", _i0e, Trait.BOUNDED | Trait.NEVER_NEGATIVE)
