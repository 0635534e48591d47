"""Draws of random numbers.

A draw first counts itself in the generator's state. Its numbers are then a function of that state
and of their place alone, so fusion may move or repeat them like any other read of state.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum

from vkdelegate.format.dtypes import DType
from vkdelegate.format.generator import GENERATOR_NAME
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Operand, Position, as_float, call, cast, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Place, Storage, Tensor, ceil_div, check_shape, dense_strides
from vkdelegate.kernels.launch import group_size

_GENERATOR = Tensor(Storage(DType.INT64, 2, Place.STATE, name=GENERATOR_NAME), DType.INT64, (2,))
_SEED, _DRAWS = _GENERATOR.select(0, 0), _GENERATOR.select(0, 1)
_FINEST = 62  # bits of a fraction, which leaves room for 1 in an int64


class Variate(IntEnum):
    LOG_GAMMA = 0
    POISSON = 1
    BINOMIAL = 2


class _Place(Position):
    """Each element's row-major position, so that no layout changes the numbers."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(1)
        self.shape, self.strides = tuple(shape), dense_strides(tuple(shape))


class Draw:
    """Use one of its methods, and compute the result before the next draw begins."""

    def __init__(self, builder: Builder, shape: Sequence[int]) -> None:
        check_shape(shape)
        builder.write(_DRAWS, _DRAWS + 1)
        self._origin = _SEED, _DRAWS, _Place(shape)

    def bits(self) -> Expr:
        """Any int64."""
        return call("random_bits", *self._origin)

    def below(self, count: Operand) -> Expr:
        """An integer from 0. `count` is read as unsigned."""
        return call("random_below", *self._origin, count)

    def uniform(self, digits: int) -> Expr:
        """A multiple of 2 ** -digits in [0, 1)."""
        return _lowest(self.bits(), digits) * 2.0**-digits

    def happens(self, chance: Expr | float) -> Expr:
        """True with this probability, however small."""
        scaled = chance * 2.0**_FINEST
        limit = cast(scaled, DType.INT64) if isinstance(scaled, Expr) else int(scaled)
        return _lowest(self.bits(), _FINEST) < limit

    def tail(self) -> tuple[Expr, Expr]:
        """A probability in (0, 0.5], and the end that it counts from. Both ends are fine."""
        bits = self.bits()
        return (_lowest(bits, _FINEST) | 1) * 2.0 ** -(_FINEST + 1), bits < 0

    def exponential(self) -> Expr:
        """Never 0."""
        chance, is_far = self.tail()
        return -where(is_far, call("log", chance), call("log1p", -chance))

    def normal(self) -> Expr:
        """Box and Muller's method, with 40 bits for the radius and 24 for the angle."""
        bits = self.bits()
        radius = call("sqrt", call("log", (_lowest(bits, 40) | 1) * 2.0**-40) * -2.0)
        return radius * call("cos", call("shift_right", bits, 40) * (math.tau * 2.0**-24))


def _lowest(bits: Expr, count: int) -> Expr:
    return bits & (1 << count) - 1


def variates(builder: Builder, kind: Variate, *parameters: Expr) -> Tensor:
    """A float32 draw for each element of the parameters, which have one shape and are valid."""
    shape = parameters[0].shape
    count = math.prod(shape)
    table = builder.empty((*shape, len(parameters)), DType.FLOAT32)
    for column, parameter in enumerate(parameters):
        builder.write(table.select(-1, column), as_float(parameter))
    result = builder.empty((count, 1), DType.FLOAT32)
    builder.write(_DRAWS, _DRAWS + 1)
    _add_variates(builder, kind, builder.reshape(table, (count, len(parameters))), result, 0)
    return builder.reshape(result, shape)


def _add_variates(
    builder: Builder, kind: Variate, table: Tensor, result: Tensor, first: int
) -> None:
    count, size = table.shape[0], group_size(builder.features, 64)
    if not builder.fits(table):
        for start, length in halves(count):
            parts = table.narrow(0, start, length), result.narrow(0, start, length)
            _add_variates(builder, kind, *parts, first + start)
        return
    builder.add(
        Step(
            "variates",
            ceil_div(count, size),
            {"GROUP_SIZE": size, "KIND": kind},
            pushed(count=count, first=first),
            inputs={"generator": _GENERATOR},
            source=builder.source(table, table.shape, 1),
            sink=sink_into(result, 1),
            variant=kind.name.lower(),
        )
    )
