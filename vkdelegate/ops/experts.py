"""What a mixture of experts needs: a product for each group of rows."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.expr import Expr, Position, clamp, positions, where
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Tensor
from vkdelegate.kernels import chosen
from vkdelegate.kernels.projection import Matrix, chunk_length
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops.arguments import require
from vkdelegate.ops.fused_operands import Origins, dequantized
from vkdelegate.ops.matmul import product
from vkdelegate.ops.packed_weights import as_matrix, from_start
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


@operator("_grouped_mm", traits=Trait.LAYER | Trait.TAKES_INDICES)
def grouped_mm(
    builder: Builder,
    x: Tensor,
    weights: Tensor,
    ends: Tensor | None,
    bias: Tensor | None,
    dtype: DType | None,
) -> Tensor:
    """The rows up to each of `ends` meet that group's matrix. Rows past the last give zeros."""
    if ends is None or bias is not None or (x.rank, weights.rank) != (2, 3):
        raise UnsupportedError("it takes groups of rows, a matrix for each, and no bias")
    require(ends.shape == weights.shape[:1], "it takes one end for each matrix")
    require(x.is_float and weights.is_float and not ends.is_float, "it multiplies floats")
    require(x.shape[1] == weights.shape[1], f"rows {x.shape} do not fit matrices {weights.shape}")
    groups = reduce(builder, ends <= Position(x.shape[0], 0, 2), [1], Reduction.SUM)
    count, length, width = weights.shape
    stack = weights.transpose().view((count * width, length))
    if stack is None:
        stack = builder.prepacked(_one_below_the_other, weights)
    rows = linear_by_expert(builder, x.unsqueeze(1), stack, groups, count).select(1, 0)
    return builder.compute(rows, x.dtype if dtype is None else dtype)


def _one_below_the_other(builder: Builder, weights: Tensor) -> Tensor:
    count, length, width = weights.shape
    return builder.reshape(weights.transpose(), (count * width, length))


@operator("vkdelegate::linear_by_expert", traits=Trait.LAYER | Trait.TAKES_INDICES)
def linear_by_expert(
    builder: Builder,
    x: Tensor,
    weight: Tensor,
    experts: Tensor,
    count: int,
    *,
    origins: Origins = (),
) -> Tensor:
    """See backend/operators.py."""
    require(
        (x.rank, weight.rank, experts.rank) == (3, 2, 2), "it takes tokens, a stack and choices"
    )
    require(x.is_float and weight.is_float and not experts.is_float, "it multiplies floats")
    require(count > 0 and not weight.shape[0] % count, f"{count} experts do not share its weight")
    (tokens, slots), (height, length) = experts.shape, weight.shape
    fits = x.shape in ((tokens, slots, length), (tokens, 1, length))
    require(fits, f"rows {x.shape} do not fit matrices {weight.shape} and choices {experts.shape}")
    shape = tokens, slots, height // count
    if not x.numel * experts.numel * height:
        return builder.compute(0.0, x.dtype, shape)
    choices = builder.reshape(experts, (tokens * slots,))
    stack = _Stack(weight.unflatten(0, (count, shape[2])), _as_read(builder, weight, origins))
    rows = _by_choice(builder, x.expand((tokens, slots, length)), stack, choices)
    is_known = (choices.unsqueeze(1) >= 0) & (choices.unsqueeze(1) < count)
    result = builder.compute(where(is_known, rows, 0.0), x.dtype, order=range(2))
    return builder.reshape(result, shape)


class _Stack(NamedTuple):
    weights: Tensor  # [experts, N, K]
    matrix: Matrix | None  # the same, if the fast kernels can read it


def _as_read(builder: Builder, weight: Tensor, origins: Origins) -> Matrix | None:
    if not chosen.has_bindings(builder):
        return None
    if source := dequantized(origins, weight):
        matrix, factors = as_matrix(builder, source)
        if matrix and factors is not None:
            return replace(matrix, scales=from_start(builder, factors.unsqueeze(1)))
        if matrix and matrix.scales is not None:
            return matrix
    stored = weight.storage.dtype
    return Matrix(weight, stored) if weight.has_aligned_rows(chunk_length(stored)) else None


def _by_choice(builder: Builder, x: Tensor, stack: _Stack, choices: Tensor, first: int = 0) -> Expr:
    """Right for the rows whose experts are in `stack`, which holds those from `first` on."""
    weights, matrix = stack
    count, width, length = weights.shape
    fits = matrix.fits(builder) if matrix else builder.fits(weights)
    if count > 1 and not fits:
        (_, middle), _ = spans = halves(count)
        low, high = (
            _by_choice(builder, x, _part(stack, start, size), choices, first + start)
            for start, size in spans
        )
        return where(choices.unsqueeze(1) < first + middle, low, high)
    choice = clamp(choices - first, 0, count - 1)
    if matrix and fits and chosen.fits(builder, choices.numel, count, max(width, length)):
        return chosen.multiply(builder, x, matrix, count, builder.compute(choice, DType.INT32))
    x = builder.reshape(x, (choices.numel, length))
    if count == 1:
        return product(builder, x, weights.select(0, 0).transpose())
    _, column, term = positions((x.shape[0], width, length))
    choice = clamp(choices.unsqueeze(1).unsqueeze(2) - first, 0, count - 1)
    terms = x.unsqueeze(1) * builder.take(weights, [choice, column, term])
    return reduce(builder, terms, [2], Reduction.SUM).select(2, 0)


def _part(stack: _Stack, start: int, count: int) -> _Stack:
    weights, matrix = stack
    rows = weights.shape[1]
    is_bindable = matrix and (matrix.scales is None or start * rows % BINDING_ALIGNMENT == 0)
    part = matrix.narrow(start * rows, count * rows) if matrix and is_bindable else None
    return _Stack(weights.narrow(0, start, count), part)
