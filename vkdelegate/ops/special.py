"""Special functions. They are rare, so they are composed from others instead of written in GLSL."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, as_expr, as_float, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import require
from vkdelegate.ops.promotion import Scalar, floating, result_type
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_WINITZKI = 0.147
_STIRLING_FROM = 4  # smaller arguments are first raised by this much
_LOG_GAMMA_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240)
_BESSEL_ASYMPTOTIC_FROM = 10
_ERFCX_ASYMPTOTIC_FROM = 8
_ERFCX_SERIES = (1.0, -1 / 2, 3 / 4, -15 / 8, 105 / 16)
_ERFCX_OVERFLOWS_BELOW = -9.382414
_HASTINGS = (2.515517, 0.802853, 0.010328), (1.0, 1.432788, 0.189269, 0.001308)
_ZETA_TERMS = 7  # that are summed one by one
_ZETA_SERIES = (1 / 12, -1 / 720, 1 / 30240, -1 / 1209600)  # Bernoulli's numbers over factorials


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


def _bessel(x: Expr, order: int, is_scaled: bool) -> Expr:
    """I0 or I1. As in PyTorch, it overflows where the exponential does, and is NaN at infinity."""
    size = call("abs", x)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(17)]
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 10)]
    small = _polynomial(size * size * 0.25, powers) * (size * 0.5 if order else 1.0)
    large = _polynomial(1 / size, [math.prod(ratios[:k], start=1.0) for k in range(10)])
    large = large / math.sqrt(2 * math.pi) * call("rsqrt", size)
    if is_scaled:
        value = where(size < _BESSEL_ASYMPTOTIC_FROM, small * call("exp", -size), large)
    else:
        value = where(size < _BESSEL_ASYMPTOTIC_FROM, small, large * call("exp", size))
    return where(x < 0, -value, value) if order else value


def _times_exp_of_square(value: Expr, x: Expr, scale: float) -> Expr:
    """For |x| below 16. Most of the square is exact, or its rounding would be magnified."""
    most = call("trunc", x * 256.0) * (1 / 256)
    rest = (x - most) * (x + most)
    return value * call("exp", rest * scale) * call("exp", most * most * scale)


def _erfcx(x: Expr) -> Expr:
    near = call("hardtanh", x, _ERFCX_OVERFLOWS_BELOW, float(_ERFCX_ASYMPTOTIC_FROM))
    inverse = call("true_divide", 1, call("maximum", x, _ERFCX_ASYMPTOTIC_FROM))
    far = _polynomial(inverse * inverse, _ERFCX_SERIES) * inverse * (1 / math.sqrt(math.pi))
    value = where(
        x < _ERFCX_ASYMPTOTIC_FROM, _times_exp_of_square(call("erfc", near), near, 1), far
    )
    return where(x < _ERFCX_OVERFLOWS_BELOW, math.inf, where(x >= math.inf, 0.0, value))


def _scaled_tail(size: Expr) -> Expr:
    """The chance that a standard normal variable is above `size`, times exp(size ** 2 / 2)."""
    return _erfcx(size * math.sqrt(0.5)) * 0.5


def _log_ndtr(x: Expr) -> Expr:
    size = call("abs", x)
    scaled = _scaled_tail(size)
    above = _times_exp_of_square(scaled, call("minimum", size, 15.0), -0.5)
    return where(x < 0, call("log", scaled) - size * 0.5 * size, call("log1p", -above))


def _ndtri(p: Expr) -> Expr:
    """In the tails, Hastings' approximation and one of Newton's steps on the logarithm."""
    chance = call("minimum", p, 1 - p)
    depth = -call("log", chance)
    root = call("sqrt", depth * 2.0)
    guess = root - _polynomial(root, _HASTINGS[0]) / _polynomial(root, _HASTINGS[1])
    scaled = _scaled_tail(guess)
    excess = call("log", scaled) + (depth - guess * guess * 0.5)
    size = guess + excess * scaled * math.sqrt(2 * math.pi)
    tail = call("copysign", where(call("equal", chance, 0), math.inf, size), p - 0.5)
    return where(chance > 0.2, _erfinv(p * 2.0 - 1) * math.sqrt(2), tail)


def _sum_over_integral(s: Expr | float, start: Expr) -> Expr:
    """Of the power -s, from a large `start` on. It is Euler and Maclaurin's formula."""
    inverse, rest = 1 / start, as_expr(_ZETA_SERIES[-1])
    for k in reversed(range(1, len(_ZETA_SERIES))):
        rest = _ZETA_SERIES[k - 1] + rest * (inverse * (s + 2 * k - 1)) * (inverse * (s + 2 * k))
    return 1 + inverse * (s - 1) * (0.5 + rest * inverse * s)


def _zeta(s: Expr | float, q: Expr, term: Callable[[Expr], Expr]) -> Expr:
    """The sum of `term` at q, q + 1 and so on, where that is a multiple of the power -s."""

    def from_positive(start: Expr) -> Expr:
        far = start + _ZETA_TERMS
        last = term(far)
        total = where(last > 0, last * far / (s - 1) * _sum_over_integral(s, far), 0.0)
        return sum((term(start + k) for k in reversed(range(_ZETA_TERMS))), total)

    # The terms below 0 are those from the nearest on, less those beyond q.
    below = from_positive(call("ceil", q) - q) - from_positive(1 - q)
    below = where(as_expr(s) % 2 > 0, -below, below)
    value = from_positive(where(q < 0, q - call("floor", q), q)) + where(q < 0, below, 0.0)
    value = where((q >= math.inf) | call("isnan", q), math.nan, value)
    return where((q <= 0) & call("equal", q, call("floor", q)), math.inf, value)


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@operator("polygamma", traits=Trait.POLE | Trait.GROWS | Trait.MAGNIFIES)
def polygamma(builder: Builder, order: int, given: Tensor) -> Tensor:
    require(isinstance(order, int) and order >= 0, "its order must not be negative")
    x, dtype = as_float(given), floating(given.dtype)
    if not order:
        return builder.compute(_digamma(x), dtype)
    # The factorial goes inside the power, since either alone may be out of range.
    root = math.exp(math.lgamma(order + 1) / (order + 1))
    size = _zeta(order + 1.0, x, lambda at: _whole_power(root / at, order + 1))
    # Far out, the terms underflow before their sum does.
    integral = _whole_power(math.exp(math.lgamma(order) / order) / x, order)
    is_far = (x > order + 10) & (x < math.inf)
    size = where(is_far, integral * _sum_over_integral(order + 1.0, x), size)
    if order == 1:
        size = where(call("isinf", x), where(x > 0, 0.0, math.nan), size)
    return builder.compute(size if order % 2 else -size, dtype)


@operator(
    *("special_zeta", "special_zeta.other_scalar", "special_zeta.self_scalar"),
    traits=Trait.POLE | Trait.DIVIDES | Trait.GROWS | Trait.MAGNIFIES,
)
def zeta(builder: Builder, power: Scalar, start: Scalar) -> Tensor:
    s, q = as_float(power), as_float(start)
    value = _zeta(s, q, lambda at: call("pow", at, -s))
    is_complex = (q < 0) & call("not_equal", q, call("floor", q)) & (s % 1 > 0)
    value = where(s > 1, where(is_complex, math.nan, value), where(s >= 1, math.inf, math.nan))
    return builder.compute(value, floating(result_type(power, start)))


def _register(
    name: str, formula: Callable[[Expr], Expr], traits: Trait, whole: bool = False
) -> None:
    @operator(name, whole=whole, traits=traits)
    def lower(builder: Builder, x: Tensor) -> Tensor:
        return builder.compute(formula(as_float(x)), floating(x.dtype))


_register("erfinv", _erfinv, Trait.POLE)
_register("lgamma", _lgamma, Trait.POLE)
_register("digamma", _digamma, Trait.POLE)
for _name in ("i0", "special_modified_bessel_i0"):
    _register(_name, lambda x: _bessel(x, 0, False), Trait.GROWS | Trait.NEVER_NEGATIVE)
for _name in ("special_i1", "special_modified_bessel_i1"):
    _register(_name, lambda x: _bessel(x, 1, False), Trait.GROWS)
_register("special_i0e", lambda x: _bessel(x, 0, True), Trait.BOUNDED | Trait.NEVER_NEGATIVE)
_register("special_i1e", lambda x: _bessel(x, 1, True), Trait.BOUNDED)
_register("special_erfcx", _erfcx, Trait.GROWS | Trait.NEVER_NEGATIVE)
_register("special_log_ndtr", _log_ndtr, Trait.GROWS, whole=True)
_register("special_ndtri", _ndtri, Trait.POLE)
