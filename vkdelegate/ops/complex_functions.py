"""Functions of complex numbers, as formulas of their parts in either precision."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from vkdelegate.ops.double_functions import Real, call, where


@dataclass(frozen=True, eq=False)
class Complex:
    """An operand that is not one of these is real."""

    real: Real
    imaginary: Real

    def __add__(self, other: Complex | Real) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real + other, self.imaginary)
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imaginary)

    def __sub__(self, other: Complex | Real) -> Complex:
        return self + -other

    def __mul__(self, other: Complex | Real) -> Complex:
        a, b = self.real, self.imaginary
        if not isinstance(other, Complex):
            return Complex(a * other, b * other)
        return Complex(a * other.real - b * other.imaginary, a * other.imaginary + b * other.real)

    def __truediv__(self, other: Complex | Real) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real / other, self.imaginary / other)
        # Scaled, so that the divisor's squares neither overflow nor vanish.
        size = call("maximum", call("abs", other.real), call("abs", other.imaginary))
        is_zero = call("equal", size, 0.0)
        c, d = where(is_zero, 1.0, other.real / size), where(is_zero, 0.0, other.imaginary / size)
        turned: Complex = self * Complex(c, -d) / (c * c + d * d)
        return Complex(turned.real / size, turned.imaginary / size)

    @property
    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)

    @property
    def size(self) -> Real:
        return call("hypot", self.real, self.imaginary)

    @property
    def angle(self) -> Real:
        return call("atan2", self.imaginary, self.real)

    @property
    def is_zero(self) -> Real:
        return call("equal", self.real, 0.0) & call("equal", self.imaginary, 0.0)


def polar(size: Real, angle: Real) -> Complex:
    return Complex(size * call("cos", angle), size * call("sin", angle))


def exp(z: Complex) -> Complex:
    return polar(call("exp", z.real), z.imaginary)


def expm1(z: Complex) -> Complex:
    half = call("sin", z.imaginary * 0.5)
    real = call("expm1", z.real) * call("cos", z.imaginary) - 2.0 * half * half
    return Complex(real, exp(z).imaginary)


def log(z: Complex) -> Complex:
    return Complex(call("log", z.size), z.angle)


def log1p(z: Complex) -> Complex:
    far, near = log(z + 1.0), call("log1p", z.real * (z.real + 2.0) + z.imaginary * z.imaginary)
    return Complex(where(z.size < 0.5, near * 0.5, far.real), far.imaginary)


def sqrt(z: Complex) -> Complex:
    larger = call("sqrt", call("abs", z.real) * 0.5 + z.size * 0.5)
    smaller = where(z.is_zero, 0.0, call("abs", z.imaginary) * 0.5 / larger)
    imaginary = call("copysign", where(z.real < 0.0, larger, smaller), z.imaginary)
    return Complex(where(z.real < 0.0, smaller, larger), imaginary)


def reciprocal(z: Complex) -> Complex:
    return Complex(1.0, 0.0) / z


def power(base: Complex, exponent: Complex | Real) -> Complex:
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return _POWERS[exponent](base)
    value = exp(log(base) * exponent)
    real = exponent.real if isinstance(exponent, Complex) else exponent
    is_flat = exponent.is_zero if isinstance(exponent, Complex) else call("equal", exponent, 0.0)
    is_special = is_flat | (base.is_zero & call("less", 0.0, real))
    return Complex(
        where(is_flat, 1.0, where(is_special, 0.0, value.real)),
        where(is_special, 0.0, value.imaginary),
    )


def sinh(z: Complex) -> Complex:
    a, b = z.real, z.imaginary
    return Complex(call("sinh", a) * call("cos", b), call("cosh", a) * call("sin", b))


def cosh(z: Complex) -> Complex:
    a, b = z.real, z.imaginary
    return Complex(call("cosh", a) * call("cos", b), call("sinh", a) * call("sin", b))


def tanh(z: Complex) -> Complex:
    """Both sides of the fraction are divided by cosh², which may overflow."""
    slope, sine, cosine = call("tanh", z.real), call("sin", z.imaginary), call("cos", z.imaginary)
    decay = call("exp", call("abs", z.real) * -2.0)
    imaginary = sine * cosine * decay * 4.0 / ((decay + 1.0) * (decay + 1.0))
    divisor = cosine * cosine + slope * slope * sine * sine
    return Complex(slope / divisor, imaginary / divisor)


# These three are Kahan's, which have the right sign on each branch cut.
def asin(z: Complex) -> Complex:
    below, above = sqrt(-z + 1.0), sqrt(z + 1.0)
    real = call("atan2", z.real, (below * above).real)
    return Complex(real, call("asinh", (below.conjugate * above).imaginary))


def acos(z: Complex) -> Complex:
    below, above = sqrt(-z + 1.0), sqrt(z + 1.0)
    real = call("atan2", below.real, above.real) * 2.0
    return Complex(real, call("asinh", (above.conjugate * below).imaginary))


def acosh(z: Complex) -> Complex:
    below, above = sqrt(z - 1.0), sqrt(z + 1.0)
    real = call("asinh", (below.conjugate * above).real)
    return Complex(real, call("atan2", below.imaginary, above.real) * 2.0)


def atanh(z: Complex) -> Complex:
    return (log1p(z) - log1p(-z)) * 0.5


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imaginary, z.real)


def _turned(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """Makes a circular function of a hyperbolic one, and the reverse."""
    return lambda z: -_times_i(function(_times_i(z)))


_POWERS: dict[float, Callable[[Complex], Complex]] = {
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: sqrt,
    -0.5: lambda z: reciprocal(sqrt(z)),
    -1: reciprocal,
    -2: lambda z: reciprocal(z * z),
}

# By the names of their operators.
FUNCTIONS: dict[str, Callable[[Complex], Complex | Real]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, sqrt, reciprocal, sinh, cosh, tanh)},
    **{f.__name__: f for f in (asin, acos, acosh, atanh)},
    "abs": lambda z: z.size,
    "angle": lambda z: z.angle,
    "rsqrt": _POWERS[-0.5],
    "exp2": lambda z: exp(z * math.log(2)),
    "log2": lambda z: log(z) / math.log(2),
    "log10": lambda z: log(z) / math.log(10),
    "sigmoid": lambda z: tanh(z * 0.5) * 0.5 + 0.5,
    "sin": _turned(sinh),
    "cos": lambda z: cosh(_times_i(z)),
    "tan": _turned(tanh),
    "asinh": _turned(asin),
    "atan": _turned(atanh),
}
