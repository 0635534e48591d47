"""Random numbers. The padding draws too, from parameters that are valid."""

from __future__ import annotations

from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Position, where
from vkdelegate.ir.unread import Bounded, Padded, Unread, cut, holds_unread
from vkdelegate.kernels.sort import argsort
from vkdelegate.ops.bounded.elementwise import full, over_ones
from vkdelegate.ops.bounded.numbers import ensure_that
from vkdelegate.ops.bounded.padding import filled, room_for
from vkdelegate.ops.bounded.table import Plain, only_if, rule

_FOR_EACH_ELEMENT = (
    "rand_like randn_like randint_like randint_like.low_dtype uniform normal_functional "
    "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor log_normal exponential cauchy "
    "geometric bernoulli bernoulli.p bernoulli.Tensor native_dropout random random.from random.to "
    "poisson binomial _standard_gamma"
)


@rule(*_FOR_EACH_ELEMENT.split())
def for_each_element(builder: Builder, plain: Plain, *arguments: Any) -> Any:
    only_if(not any(isinstance(each, Unread) for each in arguments))
    return over_ones(builder, plain, *arguments)


def _register_sized(position: int, *names: str) -> None:
    @rule(*names)
    def lower(builder: Builder, plain: Plain, *arguments: Any) -> Bounded:
        """The argument at `position` is the shape."""
        before, (sizes, *after) = arguments[:position], arguments[position:]
        only_if(not holds_unread((before, after)))
        return full(builder, lambda shape: plain(*before, shape, *after), sizes)


_register_sized(0, "rand", "randn")
_register_sized(1, "randint")
_register_sized(2, "randint.low", "normal.float_float")


@rule("randperm")
def randperm(builder: Builder, plain: Plain, size: Unread, dtype: Any, *rest: object) -> Bounded:
    """The first places of a longer permutation are in random order too."""
    only_if(dtype in (None, DType.INT64))
    room = room_for(builder, size)
    keys = where(Position(room) < size.tensor, plain(room, None), room)
    return cut(argsort(builder, builder.compute(keys, DType.INT64), room, False), [size])


@rule("multinomial")
def multinomial(
    builder: Builder, plain: Plain, weights: Bounded, count: Any, replaces: bool, generator: None
) -> Bounded:
    """A category in the padding has no weight, and so comes after all the true ones."""
    only_if(not holds_unread(count))
    x = Padded.of(weights)
    last, problem = x.rank - 1, "multinomial asks for more categories than there are"
    ensure_that(builder, "ge", x.sizes[last], 1 if replaces else count, problem)
    rows = Padded(filled(builder, x, 1, range(last)), x.sizes)
    drawn = plain(filled(builder, rows, 0, [last]), count, replaces, generator)
    return cut(drawn, [*x.sizes[:last], count])
