"""Activations. Those that are kept whole would be slower or less exact in pieces."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, call, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.ops.arguments import require
from vkdelegate.ops.logic import clamp
from vkdelegate.ops.promotion import Scalar
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


def _gelu(x: Expr, approximation: str) -> Expr:
    require(approximation in ("none", "tanh"), f"{approximation!r} is not a form of GELU")
    return call("tanh_gelu" if approximation == "tanh" else "gelu", x)


def _elu(x: Expr, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Expr:
    return where(x > 0.0, x, call("expm1", x * input_scale) * alpha) * scale


def _softplus(x: Expr, beta: Scalar, threshold: Scalar) -> Expr:
    scaled = x * beta
    return where(scaled > threshold, x, call("log1p", call("exp", scaled)) / beta)


# Each formula takes the schema's arguments. With it is whether it is kept whole, and its traits.
_ON_FLOATS: dict[str, tuple[Callable[..., Expr], bool, Trait]] = {
    "gelu": (_gelu, False, Trait.NONE),
    "silu": (partial(call, "silu"), True, Trait.NONE),
    "mish": (partial(call, "mish"), True, Trait.NONE),
    "hardsigmoid": (partial(call, "hardsigmoid"), True, Trait.BOUNDED),
    "hardswish": (partial(call, "hardswish"), True, Trait.NONE),
    "leaky_relu": (partial(call, "leaky_relu"), False, Trait.NONE),
    "_prelu_kernel": (partial(call, "leaky_relu"), False, Trait.NONE),
    "elu": (_elu, True, Trait.NONE),
    "softplus": (_softplus, False, Trait.NEVER_NEGATIVE),
}


def _on_floats(formula: Callable[..., Expr]) -> Callable[..., Tensor]:
    def lower(builder: Builder, x: Tensor, *arguments: Any) -> Tensor:
        require(x.is_float, "it takes floats")
        return builder.compute(formula(x, *arguments), x.dtype)

    return lower


for _name, (_formula, _whole, _traits) in _ON_FLOATS.items():
    operator(_name, whole=_whole, traits=_traits)(_on_floats(_formula))


@operator("relu", traits=Trait.NEVER_NEGATIVE)
def relu(builder: Builder, x: Tensor) -> Tensor:
    return builder.compute(call("relu", x) if x.is_float else call("maximum", x, 0), x.dtype)


@operator("hardtanh", traits=Trait.CLAMPS)
def hardtanh(builder: Builder, x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    if not x.is_float:  # unlike in clamp, float bounds do not make floats of integers
        low, high = (builder.compute(bound, x.dtype) for bound in (low, high))
    return clamp(builder, x, low, high)


@operator("glu")
def glu(builder: Builder, x: Tensor, dim: int) -> Tensor:
    require(x.is_float and x.rank, "it takes floats with a dimension")
    half, is_odd = divmod(x.shape[wrap_dim(dim, x.rank)], 2)
    require(not is_odd, "the dimension to halve has an odd size")
    gate = call("sigmoid", x.narrow(dim, half, half))
    return builder.compute(x.narrow(dim, 0, half) * gate, x.dtype)
