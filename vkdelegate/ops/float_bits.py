"""Operators on the parts of floats. They work on bits, since a device may flush subnormals."""

from __future__ import annotations

import math

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, as_float, call, cast, clamp, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import require
from vkdelegate.ops.promotion import floating, result_type
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_SIGN, _MAGNITUDE, _INFINITE, _FRACTION = -(1 << 31), (1 << 31) - 1, 0xFF << 23, (1 << 23) - 1
_SUBNORMAL_UNIT = -149  # the exponent of float32's least number
_EXACT = Trait.MAGNIFIES | Trait.GROWS


def _parts(x: Expr) -> tuple[Expr, Expr]:
    """As `frexp` gives them."""
    bits = call("to_bits", x)
    size = bits & _MAGNITUDE
    is_subnormal = size <= _FRACTION
    normal = where(is_subnormal, call("to_bits", as_float(size)), size)
    fraction = call("from_bits", bits & _SIGN | 126 << 23 | normal & _FRACTION)
    exponent = call("shift_right", normal, 23) + where(is_subnormal, _SUBNORMAL_UNIT - 126, -126)
    is_ordinary = (size > 0) & (size < _INFINITE)
    return where(is_ordinary, fraction, x), where(is_ordinary, exponent, 0)


@operator("frexp.Tensor", traits=_EXACT)
def frexp(builder: Builder, x: Tensor) -> list[Tensor]:
    require(x.is_float, "it takes floats")
    fraction, exponent = _parts(x)
    return [builder.compute(fraction, x.dtype), builder.compute(exponent, DType.INT32)]


@operator("ldexp.Tensor", traits=_EXACT)
def ldexp(builder: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    dtype = floating(result_type(x, exponent))
    if exponent.is_float:
        return builder.compute(x * call("exp2", exponent), dtype)
    fraction, own = _parts(as_float(x))
    total = clamp(clamp(exponent, -400, 400) + own, -200, 200)
    steps = call("abs", call("round", call("ldexp", fraction, total - _SUBNORMAL_UNIT)))
    subnormal = call("copysign", call("from_bits", cast(steps, DType.INT64)), fraction)
    value = where(total <= -126, subnormal, call("ldexp", fraction, total))
    return builder.compute(where(call("abs", fraction) < 1, value, fraction), dtype)


def _encoded(x: Expr, dtype: DType) -> Expr:
    """The bits of a float of this type, as a signed integer."""
    bits = call("to_bits", x)
    if dtype is not DType.FLOAT16:
        return call("shift_right", bits, 32 - dtype.bits)
    size = call("abs", x)
    wide = call("shift_right", bits & _MAGNITUDE, 13)
    normal = wide - where(size < math.inf, 112 << 10, 224 << 10)
    code = where(size < 2.0**-14, cast(call("minimum", size, 1.0) * 2.0**24, DType.INT64), normal)
    return where(bits < 0, code - (1 << 15), code)


def _decoded(code: Expr, dtype: DType) -> Expr:
    if dtype is not DType.FLOAT16:
        return call("from_bits", call("shift_left", code, 32 - dtype.bits))
    size = code & 0x7FFF
    wide = call("shift_left", size + where(size < 0x7C00, 112 << 10, 224 << 10), 13)
    value = where(size < 1 << 10, size * 2.0**-24, call("from_bits", wide))
    return where((code & 1 << 15) > 0, -value, value)


@operator("nextafter", traits=_EXACT)
def nextafter(builder: Builder, x: Tensor, goal: Tensor) -> Tensor:
    dtype = result_type(x, goal)
    require(dtype.is_float, "it takes floats")
    start, end = (cast(each, dtype) for each in (x, goal))
    here, there = (call("sort_key", each) for each in (start, end))
    is_inward = where(here > 0, there < here, (here < 0) & (there > here))
    code = _encoded(where(call("equal", here, 0), call("copysign", 0.0, end), start), dtype)
    value = where(call("equal", here, there), end, _decoded(code + where(is_inward, -1, 1), dtype))
    return builder.compute(where(call("isnan", start) | call("isnan", end), math.nan, value), dtype)


@operator("view.dtype", "view_copy.dtype", traits=_EXACT)
def reinterpret(builder: Builder, x: Tensor, dtype: DType) -> Tensor:
    if dtype is x.dtype:
        return x
    require(dtype.bits == x.dtype.bits, "the GPU views only a type of the same width")
    code = _encoded(x, x.dtype) if x.is_float else x
    return builder.compute(_decoded(code, dtype) if dtype.is_float else code, dtype)
