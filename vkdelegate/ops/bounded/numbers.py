"""Python's arithmetic on numbers that only the GPU knows, and the checks of them."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from math import inf
from typing import Any

import numpy as np

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Operand, as_float, call, where
from vkdelegate.ir.tensor import Place, Storage, Tensor, wrap_dim
from vkdelegate.ir.unread import Number, Padded, Size, Span, Unread, bounds, is_same, operand
from vkdelegate.ops.arguments import as_tensor
from vkdelegate.ops.arithmetic import power, quotient
from vkdelegate.ops.bounded.table import Plain, only_if, rule
from vkdelegate.ops.promotion import type_of_number
from vkdelegate.ops.sizes import BROKEN_CONDITION
from vkdelegate.ops.table import OPERATORS

_Bounds = tuple[float, float]

_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": partial(call, "add"),
    "sub": partial(call, "subtract"),
    "mul": partial(call, "multiply"),
    "floordiv": partial(call, "floor_divide"),
    "mod": partial(call, "remainder"),
    "max": partial(call, "maximum"),
    "min": partial(call, "minimum"),
    "neg": partial(call, "negate"),
    "abs": partial(call, "abs"),
    "ite": where,
}
_TO_FLOAT: dict[str, Callable[..., Expr]] = {
    "truediv": quotient,
    "float": as_float,
    "sqrt": partial(call, "sqrt"),
    "pow": lambda base, exponent: power(as_float(base), exponent),
}
_TO_INTEGER = {"int": "trunc", "trunc": "trunc", "ceil": "ceil", "floor": "floor", "round": "round"}
_TO_BOOL: dict[str, Callable[..., Expr]] = {
    "eq": partial(call, "equal"),
    "ne": partial(call, "not_equal"),
    "lt": partial(call, "less"),
    "le": partial(call, "less_equal"),
    "gt": lambda a, b: call("less", b, a),
    "ge": lambda a, b: call("less_equal", b, a),
    "not": lambda a: call("equal", a, 0),
    "and": partial(call, "and"),
    "or": partial(call, "or"),
}
# The bounds of a difference for which each comparison holds.
_HOLDS = {"eq": (0, 0), "lt": (-inf, -1), "le": (-inf, 0), "gt": (1, inf), "ge": (0, inf)}


def number_in(builder: Builder, x: Tensor) -> Unread:
    """The number that `.item()` gives."""
    return Unread(as_tensor(builder, builder.reshape(x, ()), type_of_number(x)))


def count(builder: Builder, value: Expr, most: float) -> Unread:
    """An integer from 0 to `most`."""
    return Unread(builder.reshape(as_tensor(builder, value, DType.INT64), ()), Span(0, most))


def ensure(builder: Builder, holds: Operand, problem: str) -> None:
    """Fails the call unless the one element of `holds` is true."""
    if holds is not True:
        witness = Tensor(Storage(DType.INT32, 1, Place.HOST), DType.INT32, ())  # so that it runs
        checked = builder.checked(0, holds, problem)
        builder.write(witness.expand(checked.shape), checked)


def ensure_that(builder: Builder, comparison: str, a: Number, b: Number, problem: str) -> None:
    ensure(builder, operand(calculate(builder, comparison, a, b)), problem)


def calculate(builder: Builder, name: str, *numbers: Number) -> Any:
    """`sym.NAME` of these. The host does it where it can."""
    if not any(isinstance(each, Unread) for each in numbers):
        return OPERATORS[f"sym.{name}"].lower(builder, *numbers)
    types = {_type(each) for each in numbers[name == "ite" :]}
    operands = list(map(operand, numbers))
    is_float = DType.FLOAT32 in types
    is_rounded = any(_is_rounded(each, is_float) for each in numbers)
    if name in _TO_BOOL:
        only_if(name not in ("and", "or") or types == {DType.BOOL})
        result = Unread(builder.compute(_TO_BOOL[name](*operands), DType.BOOL))
        if is_float or is_rounded:
            return replace(result, is_rounded=is_rounded)
        return _settled(result, name, *numbers)
    if name in ("truediv", "floordiv", "mod"):
        ensure_that(builder, "ne", numbers[1], 0, "a number was divided by zero")
    if name in _TO_INTEGER:
        only_if(len(numbers) == 1 and not is_rounded and types != {DType.BOOL})
        return _whole(builder, name, *numbers) if is_float else numbers[0]
    if name in _TO_FLOAT or is_float:
        # Where a rounding would make a step, only the host's doubles will do.
        only_if(name not in ("floordiv", "mod", "ite") and (name != "pow" or is_float))
        value = {**_ARITHMETIC, **_TO_FLOAT}[name](*operands)
        return Unread(builder.compute(value, DType.FLOAT32), is_rounded=True)
    only_if(not is_rounded and types == {DType.INT64})
    # The same sum of the same numbers is the same size, wherever a graph works it out.
    terms = [(n.span, n.scale, n.shift) if isinstance(n, Unread) else n for n in numbers]
    key = name, frozenset(terms) if name in ("add", "mul", "min", "max") else tuple(terms)
    return builder.once(key, lambda: _integer(builder, name, *numbers))


def product(builder: Builder, sizes: Any) -> Size:
    total: Size = reduce(partial(calculate, builder, "mul"), sizes, 1)
    return total


def _type(number: Number) -> DType:
    return number.tensor.dtype if isinstance(number, Unread) else type_of_number(number)


def _is_rounded(number: Number, as_float32: bool) -> bool:
    if isinstance(number, Unread):
        return number.is_rounded or (as_float32 and not number.tensor.is_float)
    return as_float32 and not (abs(number) < 2**127 and float(np.float32(number)) == number)


def _whole(builder: Builder, name: str, number: Any) -> Unread:
    ensure(builder, call("abs", number.tensor) < 2.0**63, "a float does not fit in an integer")
    return Unread(builder.compute(call(_TO_INTEGER[name], number.tensor), DType.INT64))


def _difference(a: Number, b: Number) -> _Bounds:
    if isinstance(a, Unread) and isinstance(b, Unread) and is_same(a, replace(b, shift=a.shift)):
        return a.shift - b.shift, a.shift - b.shift
    return bounds(a)[0] - bounds(b)[1], bounds(a)[1] - bounds(b)[0]


def _settled(result: Unread, name: str, *numbers: Number) -> Number:
    """A comparison of integers that their bounds decide, or else with the bounds it implies."""
    if name == "and":
        known = [each for each in numbers if isinstance(each, Unread)]
        return replace(result, implies=tuple(bound for each in known for bound in each.implies))
    if name in ("not", "or"):
        return result
    a, b = numbers
    (least, most), (low, high) = _difference(a, b), _HOLDS.get(name, (0, 0))
    if low <= least and most <= high:
        return name != "ne"
    if most < low or high < least:
        return name == "ne"
    limits = (
        (a, bounds(b)[0] + low, bounds(b)[1] + high),
        (b, bounds(a)[0] - high, bounds(a)[1] - low),
    )
    implies = tuple((x, low, high) for x, low, high in limits if isinstance(x, Unread))
    return result if name == "ne" else replace(result, implies=implies)


def _integer(builder: Builder, name: str, *numbers: Number) -> Number:
    if name in ("min", "max"):
        least, most = _difference(*numbers)
        if most <= 0 or least >= 0:
            return numbers[(most <= 0) != (name == "min")]
    tensor = builder.compute(_ARITHMETIC[name](*map(operand, numbers)), DType.INT64)
    unread = [each for each in numbers if isinstance(each, Unread)]
    if unread[0].span is unread[-1].span and (line := _line(name, *numbers)):
        return Unread(tensor, unread[0].span, *line) if line[0] else line[1]
    least, most = _result_bounds(name, *numbers)
    return int(least) if least == most else Unread(tensor, Span(least, most))


def _line(name: str, *numbers: Any) -> tuple[int, int] | None:
    """The result's scale and shift, if it has such. The unread numbers share their span."""
    lines = [
        (each.scale, each.shift) if isinstance(each, Unread) else (0, each) for each in numbers
    ]
    (a, b), (c, d) = lines[0], lines[-1]
    if name == "mul" and not (a and c):
        return a * d + c * b, b * d
    if name == "floordiv" and not c and d > 0 and a % d == 0:
        return a // d, b // d
    return {"add": (a + c, b + d), "sub": (a - c, b - d), "neg": (-a, -b)}.get(name)


def _result_bounds(name: str, *numbers: Number) -> _Bounds:
    (a, b), (c, d) = bounds(numbers[name == "ite"]), bounds(numbers[-1])
    if name == "sub":
        return _difference(*numbers)
    if name in ("add", "min", "max"):
        combine: Any = {"add": python.add, "min": min, "max": max}[name]
        return combine(a, c), combine(b, d)
    if name == "mul" and a >= 0 and c >= 0:
        return a * c, b and d and b * d
    if name == "floordiv" and c == d > 0:
        return a if math.isinf(a) else a // c, b if math.isinf(b) else b // c
    if name == "mod" and c > 0:
        return 0, d - 1
    others = {"abs": (0, max(-a, b)), "ite": (min(a, c), max(b, d))}
    return others.get(name, (-inf, inf))


def _register(name: str) -> None:
    rule(f"sym::{name}")(lambda builder, plain, *numbers: calculate(builder, name, *numbers))


for _name in (*_ARITHMETIC, *_TO_FLOAT, *_TO_INTEGER, *_TO_BOOL):
    _register(_name)


@rule("sym::sum")
def total(builder: Builder, plain: Plain, *terms: Number) -> Any:
    return reduce(partial(calculate, builder, "add"), terms)


@rule("sym_size.int")
def size(builder: Builder, plain: Plain, x: Padded, dim: int) -> Size:
    return Padded.of(x).sizes[wrap_dim(dim, x.rank)]


@rule("sym_numel")
def element_count(builder: Builder, plain: Plain, x: Padded) -> Size:
    return product(builder, x.sizes)


@rule("sym::check")
def check(builder: Builder, plain: Plain, condition: Unread, text: str) -> tuple[()]:
    ensure(builder, call("not_equal", condition.tensor, 0), BROKEN_CONDITION.format(text))
    is_sure = builder.work.scope.guard is None  # a branch that is not taken checks nothing
    for number, least, most in condition.implies if is_sure else ():
        number.restrict(least, most)
    return ()
