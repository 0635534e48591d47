"""Mathematical functions of one tensor."""

from __future__ import annotations

from collections.abc import Callable

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import call
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import require
from vkdelegate.ops.arithmetic import quotient
from vkdelegate.ops.promotion import floating
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

# Each is the GLSL function of the same name.
_MAKE_FLOATS = {
    "sqrt log log2 log10 log1p asin acos acosh atanh": Trait.POLE,
    "rsqrt": Trait.POLE | Trait.GROWS,
    "exp exp2 cosh": Trait.GROWS | Trait.NEVER_NEGATIVE,
    "expm1 sinh": Trait.GROWS,
    "sin cos": Trait.MAGNIFIES | Trait.BOUNDED,
    "tan": Trait.MAGNIFIES | Trait.GROWS,
    "erf erfc atan tanh sigmoid": Trait.BOUNDED,
    "asinh": Trait.NONE,
}
_KEEP_THE_TYPE = {"abs": Trait.NEVER_NEGATIVE, "sign": Trait.BOUNDED}
_ROUND = ("floor", "ceil", "trunc", "round")
_CLASSIFY = ("isnan", "isinf", "signbit")


def _unary(function: str, typed: Callable[[DType], DType]) -> Callable[[Builder, Tensor], Tensor]:
    def lower(builder: Builder, x: Tensor) -> Tensor:
        if function in _ROUND and not x.is_float:
            return x
        return builder.compute(call(function, x), typed(x.dtype))

    return lower


for _names, _traits in _MAKE_FLOATS.items():
    for _name in _names.split():
        operator(_name, traits=_traits)(_unary(_name, floating))
for _name, _traits in (_KEEP_THE_TYPE | dict.fromkeys(_ROUND, Trait.MAGNIFIES)).items():
    operator(_name, traits=_traits)(_unary(_name, lambda dtype: dtype))
for _name in _CLASSIFY:
    operator(_name)(_unary(_name, lambda dtype: DType.BOOL))


@operator("neg")
def negate(builder: Builder, x: Tensor) -> Tensor:
    return builder.compute(-x, x.dtype)


@operator("reciprocal", traits=Trait.POLE | Trait.GROWS)
def reciprocal(builder: Builder, x: Tensor) -> Tensor:
    return builder.compute(quotient(1, x), floating(x.dtype))


@operator("round.decimals", traits=Trait.MAGNIFIES)
def round_to_decimals(builder: Builder, x: Tensor, decimals: int) -> Tensor:
    require(x.is_float and abs(decimals) < 39, "it rounds floats, to a power of ten that they hold")
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return builder.compute(call("round", quotient(x, scale)) * scale, x.dtype)
    return builder.compute(quotient(call("round", x * scale), scale), x.dtype)
