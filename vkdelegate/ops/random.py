"""Random numbers, each from one attempt.

What the schemas hold after the type means nothing here. A call with a generator of its own never
gets this far, since the plain graph cannot hold one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from vkdelegate.format.dtypes import HALF_MAX, DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Operand, as_expr, broadcast_shapes, call, cast, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.draws import Draw
from vkdelegate.kernels.sort import argsort
from vkdelegate.ops.arguments import as_tensor, ensured, require
from vkdelegate.ops.promotion import Scalar, result_type
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_DIGITS = {DType.FLOAT32: 24, DType.FLOAT16: 11, DType.BFLOAT16: 8}
_FAR = Trait.RANDOM | Trait.GROWS


def _float_type(dtype: DType | None) -> DType:
    require(dtype is None or dtype in _DIGITS, "it draws floats")
    return DType.FLOAT32 if dtype is None else dtype


def _like(builder: Builder, value: Expr, x: Tensor, dtype: DType | None = None) -> Tensor:
    return builder.compute(value, x.dtype if dtype is None else dtype, x.shape, x.order)


def _with_generator(name: str, position: int, lower: Callable[..., Tensor], traits: Trait) -> None:
    """Registers the overload that has a generator among its arguments, here."""

    @operator(name, traits=traits)
    def without(builder: Builder, *arguments: Any) -> Tensor:
        return lower(builder, *arguments[:position], *arguments[position + 1 :])


@operator("rand", traits=Trait.RANDOM)
def rand(builder: Builder, shape: Sequence[int], dtype: DType | None, *rest: object) -> Tensor:
    dtype = _float_type(dtype)
    return builder.compute(Draw(builder, shape).uniform(_DIGITS[dtype]), dtype)


@operator("rand_like", traits=Trait.RANDOM)
def rand_like(builder: Builder, x: Tensor, dtype: DType | None, *rest: object) -> Tensor:
    dtype = _float_type(x.dtype if dtype is None else dtype)
    return _like(builder, Draw(builder, x.shape).uniform(_DIGITS[dtype]), x, dtype)


@operator("uniform", traits=Trait.RANDOM)
def uniform(builder: Builder, x: Tensor, low: float, high: float, generator: None) -> Tensor:
    require(low <= high and math.isfinite(high - low), f"[{low}, {high}) is no range")
    value = Draw(builder, x.shape).uniform(_DIGITS[_float_type(x.dtype)]) * (high - low) + low
    # Rounding may reach the upper end, which is not in the range.
    return _like(builder, where(cast(value, x.dtype) < cast(high, x.dtype), value, low), x)


@operator("randn", traits=Trait.RANDOM)
def randn(builder: Builder, shape: Sequence[int], dtype: DType | None, *rest: object) -> Tensor:
    return builder.compute(Draw(builder, shape).normal(), _float_type(dtype))


@operator("randn_like", traits=Trait.RANDOM)
def randn_like(builder: Builder, x: Tensor, dtype: DType | None, *rest: object) -> Tensor:
    dtype = _float_type(x.dtype if dtype is None else dtype)
    return _like(builder, Draw(builder, x.shape).normal(), x, dtype)


def _normal(builder: Builder, shape: Sequence[int], mean: Operand, deviation: Operand) -> Expr:
    if isinstance(deviation, Expr):
        deviation = ensured(builder, deviation, deviation >= 0, "a deviation is negative or NaN")
    else:
        require(deviation >= 0, "its deviation is negative")
    return Draw(builder, shape).normal() * deviation + mean


@operator("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor", traits=Trait.RANDOM)
def normal(builder: Builder, mean: Scalar, deviation: Scalar, generator: None) -> Tensor:
    shape = broadcast_shapes(as_expr(each).shape for each in (mean, deviation))
    dtype = _float_type(result_type(mean, deviation))
    return builder.compute(_normal(builder, shape, mean, deviation), dtype)


@operator("normal.float_float", traits=Trait.RANDOM)
def normal_of_shape(
    builder: Builder,
    mean: float,
    deviation: float,
    shape: Sequence[int],
    generator: None,
    dtype: DType | None,
    *rest: object,
) -> Tensor:
    return builder.compute(_normal(builder, shape, mean, deviation), _float_type(dtype))


@operator("normal_functional", traits=Trait.RANDOM)
def normal_like(builder: Builder, x: Tensor, mean: float, deviation: float, _: None) -> Tensor:
    return _like(builder, _normal(builder, x.shape, mean, deviation), x, _float_type(x.dtype))


@operator("log_normal", traits=_FAR)
def log_normal(builder: Builder, x: Tensor, mean: float, deviation: float, _: None) -> Tensor:
    require(deviation > 0, "its deviation must be positive")
    value = call("exp", _normal(builder, x.shape, mean, deviation))
    return _like(builder, value, x, _float_type(x.dtype))


@operator("exponential", traits=_FAR)
def exponential(builder: Builder, x: Tensor, rate: float, generator: None) -> Tensor:
    require(rate > 0, "its rate must be positive")
    value = Draw(builder, x.shape).exponential() * (1 / rate)
    if x.dtype is DType.FLOAT16:  # its logarithm is often taken
        value = call("maximum", value, 2.0**-24)
    return _like(builder, value, x, _float_type(x.dtype))


@operator("cauchy", traits=_FAR)
def cauchy(builder: Builder, x: Tensor, median: float, scale: float, generator: None) -> Tensor:
    require(scale > 0, "its scale must be positive")
    chance, is_low = Draw(builder, x.shape).tail()
    value = where(is_low, -scale, scale) / call("tan", chance * math.pi) + median
    if x.dtype is DType.FLOAT16:
        value = call("hardtanh", value, -HALF_MAX, HALF_MAX)
    return _like(builder, value, x, _float_type(x.dtype))


@operator("geometric", traits=_FAR)
def geometric(builder: Builder, x: Tensor, chance: float, generator: None) -> Tensor:
    require(0 < chance < 1, "its probability must lie between 0 and 1")
    waited = Draw(builder, x.shape).exponential() * (-1 / math.log1p(-chance))
    return _like(builder, call("floor", waited) + 1, x)


@operator("bernoulli.p", "bernoulli.Tensor", traits=Trait.RANDOM | Trait.DIVIDES)
def bernoulli(builder: Builder, x: Tensor, chance: Tensor | float, generator: None) -> Tensor:
    checked: Expr | float = chance
    if isinstance(chance, Tensor):
        require(chance.is_float, "its probabilities must be floats")
        is_valid = (chance >= 0) & (chance <= 1)
        checked = ensured(builder, chance, is_valid, "a probability is not between 0 and 1")
    else:
        require(0 <= chance <= 1, "its probability must lie between 0 and 1")
    return _like(builder, Draw(builder, x.shape).happens(checked), x)


@operator("bernoulli", whole=True, traits=Trait.RANDOM | Trait.POLE)
def bernoulli_of(builder: Builder, chances: Tensor, generator: None) -> Tensor:
    return bernoulli(builder, chances, chances, None)


@operator("native_dropout", traits=Trait.RANDOM)
def dropout(builder: Builder, x: Tensor, chance: float, train: bool | None) -> list[Tensor]:
    require(x.is_float and 0 <= chance <= 1, "it takes floats, and a probability")
    if train is False:
        return [x, builder.compute(True, DType.BOOL, x.shape)]
    kept = _like(builder, Draw(builder, x.shape).happens(1 - chance), x, DType.BOOL)
    return [_like(builder, x * kept * (1 / (1 - chance) if chance < 1 else 0.0), x), kept]


@operator("rrelu_with_noise_functional", traits=Trait.RANDOM)
def random_relu(
    builder: Builder, x: Tensor, noise: Tensor, low: float, high: float, train: bool, _: None
) -> list[Tensor]:
    require(x.is_float and low <= high, "it takes floats, and a range of slopes")
    if not train:
        return [_like(builder, call("leaky_relu", x, (low + high) / 2), x), noise]
    slopes = _like(builder, where(x <= 0, uniform(builder, x, low, high, None), 1.0), x)
    return [_like(builder, x * slopes, x), slopes]


def _largest_whole(dtype: DType) -> int:
    """Up to here the type holds every integer."""
    if dtype.is_float:
        return 1 << _DIGITS[dtype]
    return {DType.BOOL: 1, DType.UINT8: 255}.get(dtype, (1 << dtype.bits - 1) - 1)


def _integers(builder: Builder, shape: Sequence[int], low: int, high: int, dtype: DType) -> Expr:
    require(low < high, f"no integer lies in [{low}, {high})")
    least = 0 if dtype in (DType.BOOL, DType.UINT8) else -_largest_whole(dtype) - 1
    fits = dtype.is_float or (least <= low and high - 1 <= _largest_whole(dtype))
    require(fits, f"{dtype} does not hold all of [{low}, {high})")
    draw, count = Draw(builder, shape), high - low
    if count == 1 << 64:
        return draw.bits()
    return draw.below(count - (count >> 63 << 64)) + low


@operator("randint.low", traits=_FAR)
def randint(
    builder: Builder, low: int, high: int, shape: Sequence[int], dtype: DType | None, *rest: object
) -> Tensor:
    dtype = DType.INT64 if dtype is None else dtype
    return builder.compute(_integers(builder, shape, low, high, dtype), dtype)


@operator("randint", traits=_FAR)
def randint_from_zero(builder: Builder, *arguments: Any) -> Tensor:
    return randint(builder, 0, *arguments)


@operator("randint_like.low_dtype", traits=_FAR)
def randint_like(
    builder: Builder, x: Tensor, low: int, high: int, dtype: DType | None, *rest: object
) -> Tensor:
    dtype = x.dtype if dtype is None else dtype
    return _like(builder, _integers(builder, x.shape, low, high, dtype), x, dtype)


@operator("randint_like", "randint_like.Tensor", traits=_FAR)
def randint_like_from_zero(
    builder: Builder, x: Tensor, high: Tensor | int, dtype: DType | None, *rest: object
) -> Tensor:
    if not isinstance(high, Tensor):
        return randint_like(builder, x, 0, high, dtype)
    require(not high.rank, "its upper end must be one number")
    dtype, count = x.dtype if dtype is None else dtype, cast(high, DType.INT64)
    is_valid = count > 0 if dtype.is_float else (count > 0) & (count - 1 <= _largest_whole(dtype))
    count = builder.checked(count, is_valid, f"an upper end is not a positive number of {dtype}")
    return _like(builder, Draw(builder, x.shape).below(count), x, dtype)


@operator("random.from", traits=_FAR)
def random_from(builder: Builder, x: Tensor, low: int, high: int | None, _: None) -> Tensor:
    return randint_like(
        builder, x, low, _largest_whole(x.dtype) + 1 if high is None else high, None
    )


@operator("random.to", traits=_FAR)
def random_to(builder: Builder, x: Tensor, high: int, generator: None) -> Tensor:
    return random_from(builder, x, 0, high, None)


@operator("random", traits=_FAR)
def random(builder: Builder, x: Tensor, generator: None) -> Tensor:
    return random_from(builder, x, 0, None, None)


@operator("randperm", traits=_FAR)
def randperm(builder: Builder, count: int, dtype: DType | None, *rest: object) -> Tensor:
    dtype = DType.INT64 if dtype is None else dtype
    require(count - 1 <= _largest_whole(dtype), f"{dtype} does not hold {count} positions")
    keys = builder.compute(Draw(builder, (count,)).bits(), DType.INT64)
    return as_tensor(builder, argsort(builder, keys, count, False), dtype)


_with_generator("rand.generator", 1, rand, Trait.RANDOM)
_with_generator("rand_like.generator", 1, rand_like, Trait.RANDOM)
_with_generator("randn.generator", 1, randn, Trait.RANDOM)
_with_generator("randn_like.generator", 1, randn_like, Trait.RANDOM)
_with_generator("randint.generator", 2, randint_from_zero, _FAR)
_with_generator("randint.low_generator", 3, randint, _FAR)
_with_generator("randint_like.generator", 2, randint_like_from_zero, _FAR)
_with_generator("randint_like.Tensor_generator", 2, randint_like_from_zero, _FAR)
_with_generator("randint_like.low_generator_dtype", 3, randint_like, _FAR)
_with_generator("randperm.generator", 1, randperm, _FAR)
