"""Sizes, and arithmetic on them. The host works these out when it meets new input shapes."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable
from typing import Any

from vkdelegate.errors import InputError, UnsupportedError
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

Number = bool | int | float

BROKEN_CONDITION = "its data breaks a condition that the model was exported under: {}"

_INT64 = range(-(2**63), 2**63)


def _power(base: Number, exponent: Number) -> Number:
    estimate = math.pow(base, exponent)  # overflows quickly, where integers would fill the memory
    exact = isinstance(base, int) and isinstance(exponent, int) and exponent >= 0
    return base**exponent if exact else estimate


_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "add": python.add,
    "sub": python.sub,
    "mul": python.mul,
    "floordiv": python.floordiv,
    "truediv": python.truediv,
    "mod": python.mod,
    "pow": _power,
    "neg": python.neg,
    "pos": python.pos,
    "abs": abs,
    "eq": python.eq,
    "ne": python.ne,
    "lt": python.lt,
    "le": python.le,
    "gt": python.gt,
    "ge": python.ge,
    "max": max,
    "min": min,
    "float": float,
    "int": int,
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
    "round": round,
    "sqrt": math.sqrt,
    "log2": math.log2,
    "not": python.not_,
    "and": python.and_,
    "or": python.or_,
    "ite": lambda condition, if_true, if_false: if_true if condition else if_false,
    "sum": lambda *terms: sum(terms),
}


def _register(name: str, function: Callable[..., Number]) -> None:
    @operator(f"sym::{name}")
    def lower(builder: object, *numbers: Number) -> Number:
        if not all(isinstance(number, Number) for number in numbers):
            raise UnsupportedError(f"sym.{name} takes only numbers")
        try:
            result = function(*numbers)
        except TypeError as error:
            raise UnsupportedError(f"sym.{name} cannot take {numbers}") from error
        except (ArithmeticError, ValueError) as error:
            raise InputError(
                f"The model computes {name}{numbers}, which fails: {error}."
            ) from error
        if isinstance(result, int) and result not in _INT64:
            raise InputError(f"The model computes {name}{numbers}, which overflows int64.")
        return result


for _name, _function in _FUNCTIONS.items():
    _register(_name, _function)


@operator("sym_size.int", traits=Trait.TAKES_ANY_TYPE)
def size(builder: object, x: Any, dim: int) -> int:
    if not -len(x.shape) <= dim < len(x.shape):
        raise UnsupportedError(f"a tensor of rank {len(x.shape)} has no dimension {dim}")
    return int(x.shape[dim])


@operator("sym_numel", traits=Trait.TAKES_ANY_TYPE)
def element_count(builder: object, x: Any) -> int:
    return int(math.prod(x.shape))


@operator("_assert_scalar")
def require(builder: object, condition: Number, message: str) -> tuple[()]:
    if not condition:
        raise InputError(
            f"The input sizes break a condition that the model was exported under: {message!r}. "
            "Pass sizes that meet it."
        )
    return ()


@operator("sym::check")
def check(builder: object, condition: Number, text: str) -> tuple[()]:
    """The same, for a number that comes from a tensor's data."""
    if not condition:
        raise InputError(f"The call failed: {BROKEN_CONDITION.format(text)}.")
    return ()
