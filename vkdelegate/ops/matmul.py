"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Shape, as_expr, broadcast_shapes
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels import gemm, integer_gemm
from vkdelegate.kernels.operands import interleaved, stacked
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.fused_operands import Origins, joined, product_from_origins
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait
from vkdelegate.ops.views import split_with_sizes

_UINT8_MIDDLE = 128


@operator("mm", "bmm", "mv", "dot", traits=Trait.PRODUCT)
@operator("matmul", whole=True, traits=Trait.PRODUCT)
def matmul(builder: Builder, a: Tensor, b: Tensor, *, origins: Origins = ()) -> Tensor:
    return as_tensor(builder, product(builder, a, b, origins), a.dtype)


@operator("linear", whole=True, traits=Trait.PRODUCT | Trait.BIAS_THIRD)
def linear(
    builder: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    origins: Origins = (),
) -> Tensor:
    result = product(builder, x, weight.transpose(0, -1), origins)
    return as_tensor(builder, result if bias is None else result + bias, x.dtype)


@operator("fused::linears")
def linears(
    builder: Builder,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    origins: Origins = (),
) -> list[Tensor]:
    """Several linear layers on one input."""
    sizes = tuple(weight.shape[0] for weight in weights)
    has_bias = any(bias is not None for bias in biases)
    bias = builder.prepacked(stacked, sizes, *biases) if has_bias else None
    weight, origins = joined(partial(builder.prepacked, stacked, sizes), weights, origins)
    return split_with_sizes(builder, linear(builder, x, weight, bias, origins=origins), sizes, -1)


@operator("fused::gate_linears")
def gate_linears(
    builder: Builder,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    origins: Origins = (),
) -> list[Tensor]:
    """The two layers of a gated unit, or the two halves of one layer.

    Their columns take turns in one product, whose sink can then combine each pair.
    """
    weight, origins = joined(partial(builder.prepacked, interleaved), weights, origins)
    both, width = product(builder, x, weight.transpose(), origins), weight.shape[0] // 2
    if len(biases) == 1:
        (whole,) = biases
        biases = [None if whole is None else whole.narrow(0, at, width) for at in (0, width)]
    parts = (both.narrow(both.rank - 1, at, width, step=2) for at in (0, 1))
    return [
        as_tensor(builder, part if bias is None else part + bias, x.dtype)
        for part, bias in zip(parts, biases, strict=True)
    ]


@operator("_int_mm")
def int_mm(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    require(
        a.rank == b.rank == 2 and a.dtype in (DType.INT8, DType.UINT8) and b.dtype is DType.INT8,
        "it takes a matrix of int8 or uint8, and one of int8",
    )
    if a.shape[1] != b.shape[0] or not a.numel or not b.numel:
        return as_tensor(builder, product(builder, a, b), DType.INT32)
    if a.dtype is DType.INT8:
        return integer_gemm.multiply(builder, a, b)
    centred = builder.compute(a - _UINT8_MIDDLE, DType.INT8)
    share_of_middle = builder.prepacked(_column_sums, b) * _UINT8_MIDDLE
    return builder.compute(int_mm(builder, centred, b) + share_of_middle, DType.INT32)


def _column_sums(builder: Builder, matrix: Tensor) -> Tensor:
    return reduce(builder, matrix, [0], Reduction.SUM)


@operator("addmm", "baddbmm", "addmv", traits=Trait.PRODUCT | Trait.BIAS_FIRST)
def addmm(
    builder: Builder,
    bias: Tensor,
    a: Tensor,
    b: Tensor,
    beta: float,
    alpha: float,
    *,
    origins: Origins = (),
) -> Tensor:
    result: Expr = product(builder, a, b, origins)
    if not a.is_float:
        alpha, beta = int(alpha), int(beta)
    if alpha != 1:
        result = result * alpha
    if beta != 0:  # PyTorch then ignores the bias, NaN and all
        result = result + (bias if beta == 1 else bias * beta)
    return as_tensor(builder, result, a.dtype)


@operator("addbmm", traits=Trait.LAYER | Trait.BIAS_FIRST)
def addbmm(builder: Builder, bias: Tensor, a: Tensor, b: Tensor, *scales: float) -> Tensor:
    """The batch is only more terms of each sum."""
    fits = a.rank == b.rank == 3 and (a.shape[0], a.shape[2]) == b.shape[:2]
    require(fits, f"batches {a.shape} and {b.shape} cannot be multiplied")
    (count, rows, depth), columns = a.shape, b.shape[2]
    a = builder.reshape(a.transpose(0, 1), (rows, count * depth))
    return addmm(builder, bias, a, builder.reshape(b, (count * depth, columns)), *scales)


@operator("_trilinear")
def trilinear(builder: Builder, *arguments: Any) -> Tensor:
    """`nn.Bilinear` comes as this: a sum over the product of three tensors, each given new axes."""
    factors, axes, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = factors[0].rank + len(axes[0])
    terms = as_expr(1)
    for factor, new in zip(factors, axes):
        for dim in sorted(wrap_dim(dim, rank) for dim in new):
            factor = factor.unsqueeze(dim)
        require(factor.rank == rank, "its three tensors must come to one rank")
        terms = terms * factor
    dims = sorted({wrap_dim(dim, rank) for dim in summed})
    result = reduce(builder, terms, dims, Reduction.SUM) if dims else terms
    kept = [size for dim, size in enumerate(terms.shape) if dim not in dims]
    return builder.reshape(as_tensor(builder, result, factors[0].dtype), kept)


def product(builder: Builder, a: Tensor, b: Tensor, origins: Origins = ()) -> Tensor:
    """`torch.matmul`, with a float32 or int64 result."""
    require(
        a.rank and b.rank and a.is_float == b.is_float,
        "it multiplies two matrices or vectors of one type",
    )
    if a.rank == 1:
        return product(builder, a.unsqueeze(0), b, origins).select(-2 if b.rank > 1 else -1, 0)
    if b.rank == 1:
        return product(builder, a, b.unsqueeze(1), origins).select(-1, 0)
    require(a.shape[-1] == b.shape[-2], f"shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if not a.is_float or not a.numel or not b.numel:
        terms = a.unsqueeze(-1) * b.unsqueeze(-3)
        return reduce(builder, terms, [len(shape) - 1], Reduction.SUM).select(-2, 0)

    if (shortcut := product_from_origins(builder, a, b, origins)) is not None:
        return shortcut
    result = builder.empty(shape, DType.FLOAT32)
    a, b = a.expand((*batch, *a.shape[-2:])), b.expand((*batch, *b.shape[-2:]))
    if not any(b.strides[dim] for dim, size in enumerate(batch) if size > 1):
        # One B serves the whole batch, which is then just more rows.
        a = builder.reshape(a, (1, 1, prod(a.shape[:-1]), a.shape[-1]))
        b = b.restride((1, 1, *b.shape[-2:]), (0, 0, *b.strides[-2:]))
    else:
        a, b = _with_two_batches(builder, a, b, batch)
    target = builder.reshape(
        result, (*broadcast_shapes([a.shape[:2], b.shape[:2]]), a.shape[2], b.shape[3])
    )
    if b.shape[3] <= gemm.MATVEC_ROWS < a.shape[2]:
        a, b, target = b.transpose(), a.transpose(), target.transpose()
    gemm.multiply(builder, a, b, target)
    return result


def _with_two_batches(
    builder: Builder, a: Tensor, b: Tensor, batch: Shape
) -> tuple[Tensor, Tensor]:
    """Regroups the batch dimensions as two, without a copy if some grouping allows it."""
    for cut in range(len(batch)):
        sizes = (prod(batch[:cut]), prod(batch[cut:]))
        left, right = a.view((*sizes, *a.shape[-2:])), b.view((*sizes, *b.shape[-2:]))
        if left is not None and right is not None:
            return left, right
    sizes = (1, prod(batch))
    return builder.reshape(a, (*sizes, *a.shape[-2:])), builder.reshape(b, (*sizes, *b.shape[-2:]))
