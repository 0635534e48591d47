"""Comparisons, logic, bits, and the operators that choose between values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, call, cast, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import require
from vkdelegate.ops.promotion import Scalar, result_type
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_Lowering = Callable[[Builder, Scalar, Scalar], Tensor]

_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "eq": partial(call, "equal"),
    "ne": partial(call, "not_equal"),
    "lt": Expr.__lt__,
    "le": Expr.__le__,
    "gt": Expr.__gt__,
    "ge": Expr.__ge__,
}

_BITWISE = {
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": "and",
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": "or",
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": "xor",
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": "shift_left",
    "bitwise_left_shift.Scalar_Tensor __lshift__.Tensor __lshift__.Scalar": "shift_left",
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": "shift_right",
    "bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar": "shift_right",
}


def _comparison(formula: Callable[[Expr, Expr], Expr]) -> _Lowering:
    def lower(builder: Builder, a: Scalar, b: Scalar) -> Tensor:
        dtype = result_type(a, b)
        return builder.compute(formula(cast(a, dtype), cast(b, dtype)), DType.BOOL)

    return lower


def _beside_all_true(builder: Builder, a: Scalar, b: Scalar) -> Tensor | None:
    """transformers spreads a padding mask over the queries so. As a view, attention sees that."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        for ones, other in ((a, b), (b, a)):
            if ones.storage.is_all_true:
                return builder.compute(other, DType.BOOL).expand(call("and", a, b).shape)
    return None


def _bitwise(function: str) -> _Lowering:
    def lower(builder: Builder, a: Scalar, b: Scalar) -> Tensor:
        dtype = result_type(a, b)
        if function == "and" and dtype is DType.BOOL:
            kept = _beside_all_true(builder, a, b)
            if kept is not None:
                return kept
        return builder.compute(call(function, cast(a, dtype), cast(b, dtype)), dtype)

    return lower


def _logical(function: str) -> _Lowering:
    def lower(builder: Builder, a: Scalar, b: Scalar) -> Tensor:
        return builder.compute(call(function, cast(a, DType.BOOL), cast(b, DType.BOOL)), DType.BOOL)

    return lower


for _name, _formula in _COMPARISONS.items():
    operator(f"{_name}.Tensor", f"{_name}.Scalar")(_comparison(_formula))
for _names, _function in _BITWISE.items():
    operator(*_names.split())(_bitwise(_function))
for _function in ("and", "or", "xor"):
    operator(f"logical_{_function}")(_logical(_function))


@operator("logical_not")
def logical_not(builder: Builder, x: Tensor) -> Tensor:
    return builder.compute(call("equal", x, 0), DType.BOOL)


@operator("bitwise_not")
def bitwise_not(builder: Builder, x: Tensor) -> Tensor:
    return builder.compute(call("xor", x, 1 if x.dtype is DType.BOOL else -1), x.dtype)


@operator("where.self", traits=Trait.MOVES)
def choose(builder: Builder, condition: Tensor, a: Scalar, b: Scalar) -> Tensor:
    return builder.compute(where(cast(condition, DType.BOOL), a, b), result_type(a, b))


@operator("masked_fill.Scalar", "masked_fill.Tensor", traits=Trait.MOVES)
def masked_fill(builder: Builder, x: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    return builder.compute(where(cast(mask, DType.BOOL), cast(value, x.dtype), x), x.dtype)


@operator("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor", traits=Trait.CLAMPS)
def clamp(builder: Builder, x: Tensor, low: Scalar | None, high: Scalar | None = None) -> Tensor:
    bounds = {name: at for name, at in (("maximum", low), ("minimum", high)) if at is not None}
    require(bounds, "it needs at least one bound")
    dtype = result_type(x, *bounds.values())
    value = cast(x, dtype)
    numbers = [at for at in bounds.values() if not isinstance(at, Tensor) and at == at]
    if dtype.is_float and len(numbers) == 2:
        return builder.compute(call("hardtanh", value, *numbers), dtype)
    for name, bound in bounds.items():
        value = call(name, value, cast(bound, dtype))
    return builder.compute(value, dtype)


@operator("clamp_max", "clamp_max.Tensor")
def clamp_max(builder: Builder, x: Tensor, high: Scalar) -> Tensor:
    return clamp(builder, x, None, high)
