"""Element-wise functions, and conversions between types."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from vkdelegate.check import answers
from vkdelegate.check.sketch import Array, Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Ref

_FUNCTIONS: dict[tuple[str, tuple[Argument, ...]], Callable[[Array], Array]] = {
    ("aten.relu", ()): lambda x: np.maximum(x, 0),
    ("aten.tanh", ()): np.tanh,
    ("aten.sigmoid", ()): lambda x: 1 / (1 + np.exp(-x)),
    ("aten.erf", ()): answers.erf,
}
_ACTIVATIONS: dict[tuple[str, tuple[Argument, ...]], Callable[[Array], Array]] = {
    ("aten.silu", ()): lambda x: x / (1 + np.exp(-x)),
    ("aten.gelu", ("none",)): lambda x: x / 2 * (1 + answers.erf(x / np.sqrt(2))),
    ("aten.gelu", ("tanh",)): lambda x: (
        x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    ),
    ("aten.softplus", (1, 20)): lambda x: np.logaddexp(x, 0),
}


def convert(s: Sketch, x: Ref, dtype: DType) -> Ref:
    return s.call("aten._to_copy", x, dtype, None, None, None, False, None, gives=dtype)


@case()
def activations(s: Sketch) -> None:
    large = np.array([12, 30, 89, 100, 1e4, 1e10])  # their exponentials overflow along the way
    x = np.concatenate([s.floats(1000, scale=2), large, -large])
    given = s.input(x)
    for (op, arguments), function in (_FUNCTIONS | _ACTIVATIONS).items():
        s.expect(s.call(op, given, *arguments), function(x))


@case()
def arithmetic(s: Sketch) -> None:
    x, y = s.floats(1012, scale=10), np.abs(s.floats(1012))
    a, b = s.input(x), s.input(y)
    s.expect(s.call("aten.exp", a), np.exp(x))
    s.expect(s.call("aten.sin", a), np.sin(x))
    s.expect(s.call("aten.log", b), np.log(y))
    s.expect(s.call("aten.rsqrt", b), y**-0.5)
    s.expect(s.call("aten.div.Tensor", a, b), x / y)
    halves = np.arange(-506, 506) / 2
    s.expect(s.call("aten.round", s.input(halves)), np.round(halves), tolerance=0)


@case(finite=False)
def functions_of_infinities(s: Sketch) -> None:
    x = np.array([np.inf, -np.inf, np.nan, 0, 1, -1, 0.5, -0.5])
    given = s.input(x)
    for (op, _), function in _FUNCTIONS.items():
        s.expect(s.call(op, given), function(x))
    for name in ("exp", "log", "sqrt"):
        s.expect(s.call(f"aten.{name}", given), getattr(np, name)(x))
    s.expect(s.call("aten.isnan", given, gives=DType.BOOL), np.isnan(x))
    s.expect(s.call("aten.eq.Tensor", given, given, gives=DType.BOOL), x == x)


@case()
def integers(s: Sketch) -> None:
    x, y = s.integers(-(1 << 45), 1 << 45, 1012), s.integers(1, 1 << 17, 1012)
    a, b = s.input(x), s.input(y)
    s.expect(s.call("aten.mul.Tensor", a, b, gives=DType.INT64), x * y)
    s.expect(s.call("aten.floor_divide", a, b, gives=DType.INT64), x // y)
    narrow = s.integers(-128, 128, 7, 9, dtype=np.int8)  # neighbours share a word
    s.expect(s.call("aten.permute", s.input(narrow), (1, 0), gives=DType.INT8), narrow.T)


@case()
def half_conversion(s: Sketch) -> None:
    """Every normal float16, and the points half way between them, which round to the even one."""
    halves = np.arange(0x0400, 0x7C00, dtype=np.uint16).view(np.float16)
    halves = np.concatenate([-halves[::-1], halves])
    exact = halves.astype(np.float64)
    s.expect(convert(s, s.input(halves), DType.FLOAT32), exact, tolerance=0)
    x = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, s.floats(1000) + 8, [65519]])
    x = x.astype(np.float32)
    s.expect(convert(s, s.input(x), DType.FLOAT16), x.astype(np.float16), tolerance=0)


@case(finite=False)
def half_conversion_of_infinities(s: Sketch) -> None:
    x = np.array([65520, -65520, 1e10, np.inf, -np.inf, np.nan, 1, 0])
    halves = x.astype(np.float16)
    s.expect(convert(s, s.input(x), DType.FLOAT16), halves, tolerance=0)
    s.expect(convert(s, s.input(halves), DType.FLOAT32), halves, tolerance=0)


@case()
def bfloat16_conversion(s: Sketch) -> None:
    x = s.floats(1012, scale=1e6)
    fractions, exponents = np.frexp(x)
    rounded = convert(s, convert(s, s.input(x), DType.BFLOAT16), DType.FLOAT32)
    s.expect(rounded, np.ldexp(np.round(fractions * 256), exponents - 8), tolerance=0)
