"""Calls on float64 that go element by element. What has no rule at all is rounded to float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Number, Position
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.float64 import Double, bits_of
from vkdelegate.ops import composite, creation
from vkdelegate.ops.arguments import require
from vkdelegate.ops.double_functions import Real, call, where
from vkdelegate.ops.promotion import Scalar, result_type
from vkdelegate.ops.table import for_float64


@for_float64.otherwise
def without_rule(builder: Builder, op: str, arguments: Sequence[Any]) -> list[Any]:
    if composite.only_moves(op, arguments):
        return composite.move(builder, op, arguments)
    # Rounding would change their sizes, or they need a rewrite that knows no float64.
    require("unique" not in op and op != "aten.bincount", "the GPU does not run it on float64")
    return composite.in_float32(builder, op, arguments)


def scaled(value: Real, factor: Scalar) -> Real:
    return value if not isinstance(factor, Tensor) and factor == 1 else value * factor


def _power(base: Double, exponent: Double) -> Real:
    is_square = isinstance(exponent.bits, Number) and exponent.bits.value == bits_of(2)
    return base * base if is_square else call("pow", base, exponent)


def _divide(a: Double, b: Double, rounding: str | None = None) -> Real:
    if rounding == "floor":
        return call("floor_divide", a, b)
    return call("trunc", a / b) if rounding else a / b


def _clamp(x: Double, low: Double | None, high: Double | None = None) -> Real:
    x = x if low is None else call("maximum", x, low)
    return x if high is None else call("minimum", x, high)


def _to_decimals(x: Double, decimals: int) -> Real:
    scale = 10.0 ** abs(decimals)
    return call("round", x / scale) * scale if decimals < 0 else call("round", x * scale) / scale


def _softplus(x: Double, beta: float, threshold: float) -> Real:
    return where(x * beta > threshold, x, call("log1p", call("exp", x * beta)) / beta)


_UNARY = (
    "abs sign isnan isinf signbit round trunc floor ceil sqrt rsqrt exp exp2 expm1 log log2 log10 "
    "log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid"
)

# Each formula, with how many of its arguments are operands. The others are given as they are.
_FORMULAS: dict[str, tuple[int, Callable[..., Real]]] = {
    **{name: (1, partial(call, name)) for name in _UNARY.split()},
    **{name: (2, partial(call, name)) for name in ("minimum", "maximum", "atan2", "hypot")},
    "add.Tensor add.Scalar": (2, lambda a, b, alpha: a + scaled(b, alpha)),
    "sub.Tensor sub.Scalar": (2, lambda a, b, alpha: a - scaled(b, alpha)),
    "rsub.Tensor rsub.Scalar": (2, lambda a, b, alpha: b - scaled(a, alpha)),
    "mul.Tensor mul.Scalar": (2, Double.__mul__),
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": (2, _divide),
    "floor_divide floor_divide.Scalar": (2, partial(call, "floor_divide")),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": (2, partial(call, "remainder")),
    "fmod.Tensor fmod.Scalar": (2, partial(call, "fmod")),
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": (2, _power),
    "copysign.Tensor copysign.Scalar": (2, partial(call, "copysign")),
    "fmin": (2, lambda a, b: where(a.is_nan | (b < a), b, a)),
    "fmax": (2, lambda a, b: where(a.is_nan | (a < b), b, a)),
    "neg _neg_view _neg_view_copy": (1, Double.__neg__),
    "reciprocal": (1, lambda x: 1 / x),
    "angle": (1, lambda x: where(x.is_nan, x, where(x < 0, x.like(math.pi), 0))),
    "round.decimals": (1, _to_decimals),
    "eq.Tensor eq.Scalar": (2, partial(call, "equal")),
    "ne.Tensor ne.Scalar": (2, partial(call, "not_equal")),
    "lt.Tensor lt.Scalar": (2, Double.__lt__),
    "gt.Tensor gt.Scalar": (2, Double.__gt__),
    "le.Tensor le.Scalar": (2, partial(call, "less_equal")),
    "ge.Tensor ge.Scalar": (2, lambda a, b: call("less_equal", b, a)),
    "clamp clamp.Tensor clamp_min clamp_min.Tensor hardtanh": (3, _clamp),
    "clamp_max clamp_max.Tensor": (2, lambda x, high: _clamp(x, None, high)),
    "relu": (1, lambda x: call("maximum", x, 0)),
    "leaky_relu": (1, lambda x, slope: where(x > 0, x, x * slope)),
    "silu": (1, lambda x: x / (1 + call("exp", -x))),
    "softplus": (1, _softplus),
}


def _register(name: str, count: int, formula: Callable[..., Real]) -> None:
    @for_float64(name)
    def lower(builder: Builder, *arguments: Any) -> Any:
        operands = arguments[:count]
        if result_type(*(x for x in operands if x is not None)) is not DType.FLOAT64:
            return composite.in_float32(builder, f"aten.{name}", arguments)  # as PyTorch does
        doubles = [None if x is None else Double.of(builder, x) for x in operands]
        result = formula(*doubles, *arguments[count:])
        is_number = isinstance(result, Double)
        return result.to(DType.FLOAT64) if is_number else builder.compute(result, DType.BOOL)


for _names, (_count, _formula) in _FORMULAS.items():
    for _name in _names.split():
        _register(_name, _count, _formula)


@for_float64("_local_scalar_dense")
def item(builder: Builder, x: Tensor) -> Tensor:
    """The numbers that the GPU holds are float32."""
    builder.work.rounds_float64 = True
    return creation.item(builder, composite.convert(builder, x, DType.FLOAT32))


@for_float64("arange.start_step")
def arange(builder: Builder, start: float, end: float, step: float, *options: object) -> Tensor:
    (count,) = creation.arange(builder, start, end, step, DType.FLOAT32).shape
    steps = scaled(Double.of(builder, Position(count)), step)
    result: Tensor = (steps + start if start else steps).to(DType.FLOAT64)
    return result


for_float64("arange.start")(lambda builder, start, end, *options: arange(builder, start, end, 1))
for_float64("arange")(lambda builder, end, *options: arange(builder, 0, end, 1))


@for_float64("linspace")
def linspace(builder: Builder, start: Scalar, end: Scalar, count: int, *options: object) -> Tensor:
    first, last, at = Double.of(builder, start), Double.of(builder, end), Position(count)
    step = (last - first) / max(count - 1, 1)
    value = where(at < max(count // 2, 1), first + step * at, last - step * (count - 1 - at))
    result: Tensor = value.to(DType.FLOAT64)
    return result
