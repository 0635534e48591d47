"""Draws that take a search, or several attempts."""

from __future__ import annotations

import math

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, call, clamp, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.draws import Draw, Variate, variates
from vkdelegate.kernels.rows import Normalization, Reduction, find, normalize, reduce
from vkdelegate.kernels.scan import scan
from vkdelegate.kernels.sort import argsort
from vkdelegate.ops.arguments import as_tensor, ensured, require
from vkdelegate.ops.arithmetic import quotient
from vkdelegate.ops.searching import count_before
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

# The least normal number of each type, and the greatest below 1.
_INSIDE = {
    DType.FLOAT32: (2.0**-126, 1 - 2.0**-24),
    DType.BFLOAT16: (2.0**-126, 1 - 2.0**-8),
    DType.FLOAT16: (2.0**-14, 1 - 2.0**-11),
}
_TRAITS = Trait.RANDOM | Trait.POLE


@operator("multinomial", traits=_TRAITS | Trait.TAKES_SIZES)
def multinomial(builder: Builder, weights: Tensor, count: int, replaces: bool, _: None) -> Tensor:
    require(weights.is_float and weights.rank in (1, 2), "it takes a row of floats, or several")
    last, length = weights.rank - 1, weights.shape[-1]
    require(length and count > 0 and (replaces or count <= length), f"it cannot draw {count}")
    largest = _largest_weight(builder, weights)
    if replaces and count > 1:
        return _with_replacement(builder, quotient(weights, largest), count)
    # Each category waits for an exponential time at its own rate. The first to finish are drawn.
    waits = Draw(builder, weights.shape).exponential()
    speeds = (call("log", weights) - call("log", largest)) - call("log", waits)
    speeds = where(weights > 0, speeds, -math.inf)
    if count == 1:
        return find(builder, speeds, [last], Reduction.MAXIMUM)
    return argsort(builder, builder.compute(speeds, DType.FLOAT32), count, descending=True)


def _largest_weight(builder: Builder, weights: Tensor) -> Tensor:
    """Of each row, which is checked on the way."""
    is_valid = (weights >= 0) & (weights < math.inf)
    marked = where(is_valid, weights, math.nan)
    largest = reduce(builder, marked, [weights.rank - 1], Reduction.MAXIMUM)
    problem = "a probability is negative, infinite or NaN"
    valid = ensured(builder, largest, call("equal", largest, largest), problem)
    valid = ensured(builder, valid, call("not_equal", largest, 0), "all probabilities are 0")
    return builder.compute(valid, DType.FLOAT32)


def _with_replacement(builder: Builder, shares: Expr, count: int) -> Tensor:
    """Totals of integers are exact, so a category without weight is never drawn."""
    *rows, length = shares.shape
    tickets = builder.compute(shares * 2.0 ** (62 - length.bit_length()), DType.INT64)
    totals = scan(builder, tickets, len(rows), Reduction.SUM)
    drawn = Draw(builder, (*rows, count)).below(totals.narrow(-1, length - 1, 1))
    found = count_before(builder, totals, builder.compute(drawn, DType.INT64), with_equal=True)
    return builder.compute(call("minimum", found, length - 1), DType.INT64)


def _log_gamma(builder: Builder, shape: Tensor) -> Tensor:
    require(shape.is_float, "it takes floats")
    valid = ensured(builder, shape, shape >= 0, "a concentration is negative or NaN")
    return variates(builder, Variate.LOG_GAMMA, valid)


@operator("_standard_gamma", traits=_TRAITS | Trait.GROWS)
def gamma(builder: Builder, shape: Tensor, generator: None) -> Tensor:
    value = call("exp", _log_gamma(builder, shape))
    return builder.compute(call("maximum", value, _INSIDE[shape.dtype][0]), shape.dtype)


@operator("_sample_dirichlet", traits=_TRAITS)
def dirichlet(builder: Builder, concentration: Tensor, generator: None) -> Tensor:
    require(concentration.rank, "it takes rows")
    logarithms = _log_gamma(builder, concentration)
    shares = normalize(builder, logarithms, [concentration.rank - 1], Normalization.SOFTMAX)
    return builder.compute(clamp(shares, *_INSIDE[concentration.dtype]), concentration.dtype)


@operator("poisson", traits=_TRAITS | Trait.GROWS)
def poisson(builder: Builder, rate: Tensor, generator: None) -> Tensor:
    require(rate.is_float, "it takes floats")
    valid = ensured(builder, rate, rate >= 0, "a rate is negative or NaN")
    return as_tensor(builder, variates(builder, Variate.POISSON, valid), rate.dtype)


@operator("binomial", traits=_TRAITS | Trait.GROWS | Trait.DIVIDES)
def binomial(builder: Builder, trials: Tensor, chance: Tensor, generator: None) -> Tensor:
    require(trials.is_float and chance.is_float, "it takes floats")
    is_valid = (trials >= 0) & (chance >= 0) & (chance <= 1)
    problem = "a count is negative, or a probability is not between 0 and 1"
    valid = [ensured(builder, each, is_valid, problem) for each in (trials, chance)]
    return as_tensor(builder, variates(builder, Variate.BINOMIAL, *valid), trials.dtype)
