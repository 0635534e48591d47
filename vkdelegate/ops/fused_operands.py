"""Products that read what their operands were made from: quantized weights, a norm's input, or
an image before it was enlarged. Attention to an encoder likewise reads its query's linear layer.

compiler/rewrites/operands.py finds the call that made such an operand, its source. That call is
lowered as usual, and when nothing else reads its result, its steps are dead and never run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

from vkdelegate.format.dtypes import DType
from vkdelegate.format.packings import BY_OPERATOR
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, as_expr
from vkdelegate.ir.tensor import Place, Tensor
from vkdelegate.kernels import batched_projection, mxfp4, packed
from vkdelegate.kernels.operands import multiplies_in_half
from vkdelegate.kernels.projected_query import ProjectedQuery
from vkdelegate.kernels.projection import MOST_ROWS, Matrix, Mode, chunk_length, project
from vkdelegate.kernels.rows import Normalization, normalize
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.packed_weights import CODE_TYPES, Dequantized, as_matrix
from vkdelegate.ops.table import OPERATORS, operator
from vkdelegate.ops.traits import Trait

READERS = frozenset(  # their lowerings take the keyword `origins`
    {
        "fused.linears",
        "fused.gate_linears",
        "vkdelegate.linear_by_expert",
        "vkdelegate.cross_attend",
    }
    | {f"aten.{name}" for name in ("linear", "mm", "matmul", "addmm", "embedding", "convolution")}
)
SOURCES = frozenset(
    {
        "fused.rms_norm",
        "aten.native_layer_norm",
        "aten._to_copy",
        "aten.upsample_nearest2d",
        "aten.upsample_nearest2d.vec",
        "torchao.dequantize_affine",
        "quantized_decomposed.dequantize_per_tensor",
        "quantized_decomposed.dequantize_per_tensor.tensor",
        "quantized_decomposed.dequantize_per_channel",
        *BY_OPERATOR,
    }
)


@dataclass(frozen=True)
class Normalized:
    """`result` is `x` over the root mean square of each row, times `gain`.

    A layer norm is `centred`: it takes each row's mean away first, and may add a `bias` last.
    """

    result: Tensor
    x: Tensor
    gain: Tensor | None
    epsilon: float
    centred: bool = False
    bias: Tensor | None = None


@dataclass(frozen=True)
class Doubled:
    """`result` has a block of 2x2 pixels for each of those in `x`."""

    result: Tensor
    x: Tensor


@dataclass(frozen=True)
class Projected:
    """`result` is `factor * linear(x, weight, bias)`."""

    result: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    factor: float


_Origin: TypeAlias = Normalized | Dequantized | Doubled | Projected | None
Origins: TypeAlias = Sequence[_Origin]


@operator("fused::from_sources")
def from_sources(
    builder: Builder,
    op: str,
    arguments: Sequence[Any],
    sources: Sequence[tuple[str, Tensor, Sequence[Any]]],
) -> Any:
    """Calls `op`. Each source is an operator, its result and its arguments."""
    require(op in READERS, f"{op} reads no sources")
    origins = [_origin(builder, *source) for source in sources]
    return OPERATORS[op].lower(builder, *arguments, origins=origins)


def _origin(builder: Builder, op: str, result: Tensor, arguments: Sequence[Any]) -> _Origin:
    x, *rest = arguments
    if op == "fused.rms_norm":
        gain, epsilon = rest
        is_plain = (
            x.rank and result.shape == x.shape and (gain is None or gain.shape == x.shape[-1:])
        )
        return Normalized(result, x, gain, epsilon) if is_plain else None
    if op == "aten.native_layer_norm":
        shape, gain, bias, epsilon = rest
        is_plain = len(shape) == 1 and result.shape == x.shape
        return Normalized(result, x, gain, epsilon, True, bias) if is_plain else None
    if op == "aten.linear":
        return Projected(result, x, *rest)
    if op.startswith("aten.upsample_nearest2d"):
        factors = (rest[1] or ()) if op.endswith(".vec") else rest[1:]
        is_double = result.shape[2:] == (2 * x.shape[2], 2 * x.shape[3])
        return Doubled(result, x) if is_double and set(factors) <= {None, 2} else None
    if x.rank != 2:
        return None
    if op in BY_OPERATOR:
        return Dequantized(result, x, rest[0], packing=BY_OPERATOR[op])
    if x.storage.place is not Place.WEIGHT:
        return None
    match op, rest:
        case "aten._to_copy", _:  # a cast, a product and then the scales are quantization too
            is_cast = x.storage.dtype in CODE_TYPES and result.is_float
            return Dequantized(result.permute(x.order), x.permute(x.order)) if is_cast else None
        case "torchao.dequantize_affine", (block, scale, zero, *_):
            pass
        case "quantized_decomposed.dequantize_per_channel", (scale, zero, axis, *_):
            block = (1, x.shape[1]) if axis % 2 == 0 else (x.shape[0], 1)
        case _:
            block, (scale, zero, *_) = x.shape, rest
    if block[0] not in (1, x.shape[0]):
        return None
    counts = x.shape[0] // block[0], x.shape[1] // block[1]

    def by_row(parameter: Tensor | float) -> Tensor:
        if not isinstance(parameter, Tensor):
            parameter = builder.compute(parameter, DType.FLOAT32)
        return builder.reshape(parameter, counts).expand((x.shape[0], counts[1]))

    zeros = by_row(zero) if isinstance(zero, Tensor) or zero else None
    return Dequantized(result, x, by_row(scale), zeros)


def joined(
    join: Callable[..., Tensor], parts: Sequence[Tensor], origins: Origins
) -> tuple[Tensor, Origins]:
    """One matrix with the rows of all these. If they are quantized alike, so is its origin."""
    result = join(*parts)
    sources = [source for part in parts if (source := dequantized(origins, part))]
    if len(sources) < len(parts) or len({source.layout for source in sources}) > 1:
        return result, origins
    codes, scales, zeros = (
        None if each[0] is None else join(*each)
        for each in zip(*((source.codes, source.scales, source.zeros) for source in sources))
    )
    assert codes is not None
    return result, (*origins, Dequantized(result, codes, scales, zeros, sources[0].packing))


@operator("fused::rms_norm", traits=Trait.BOUNDED)
def rms_norm(builder: Builder, x: Tensor, gain: Tensor | None, epsilon: float) -> Tensor:
    require(x.is_float, "it normalizes floats")
    unit = normalize(builder, x, range(x.rank)[-1:], Normalization.RMS_NORM, epsilon)
    return as_tensor(builder, unit if gain is None else unit * gain, x.dtype)


def product_from_origins(builder: Builder, a: Tensor, b: Tensor, origins: Origins) -> Tensor | None:
    """`a @ b` for floats, or None if it is best left to the plain product."""
    if b.rank != 2:
        return None
    weights, count = b.transpose(), prod(a.shape[:-1])
    source = dequantized(origins, weights)
    matrix, factors = as_matrix(builder, source) if source else (None, None)
    if not source and weights.has_aligned_rows(chunk_length(weights.storage.dtype)):
        matrix = Matrix(weights, weights.storage.dtype)
    if matrix is None or not all(part.fits(builder) for part, _ in matrix.pieces(builder, b)):
        return None
    half, is_held = multiplies_in_half(builder, a, b), matrix.codes.storage.place is Place.WEIGHT
    is_batch = half and is_held and batched_projection.suits(builder.target, count, matrix)
    norm = _normalized(builder, origins, a) if count <= MOST_ROWS and not is_batch else None
    if not (norm or source or is_batch):
        return None

    shape = (count, a.shape[-1])
    if norm:
        result = builder.empty((count, b.shape[1]), DType.FLOAT32)
        mode, (rows, *later) = _parts(builder, norm)
        project(builder, rows, matrix, result, mode, *later, epsilon=norm.epsilon)
    elif is_batch:
        result = batched_projection.multiply(builder, builder.reshape(a, shape), matrix)
    elif matrix.format is DType.FLOAT4_E2M1:
        result = mxfp4.multiply(builder, builder.reshape(a, shape), matrix, DType.FLOAT32)
    else:
        result = packed.multiply(builder, builder.reshape(a, shape), matrix, half)
    if source and source.scales is None:
        builder.created.remove(result.storage)  # sums of bare codes are too large for float16
    if factors is not None:
        result = builder.compute(result * factors, DType.FLOAT32)
    return builder.reshape(result, (*a.shape[:-1], b.shape[1]))


def _parts(builder: Builder, norm: Normalized) -> tuple[Mode, list[Expr]]:
    """What `project` fetches in the place of the norm's result."""
    width = norm.x.shape[-1]
    x = builder.reshape(norm.x, (norm.x.numel // width, 1, width))
    if not norm.centred:
        return Mode.NORMALIZED, [x if norm.gain is None else x * norm.gain, x]
    return Mode.STANDARDIZED, [x, *_gain_and_bias(norm)]


def projected_query(builder: Builder, origins: Origins, query: Tensor) -> ProjectedQuery | None:
    """If the query is one token's, and all of a layer's result in its own order."""
    layer, (batches, heads, _, width) = _origin_of(origins, query), query.shape
    if not isinstance(layer, Projected) or layer.x.shape[:-1] != (batches, 1):
        return None
    whole = layer.result.shape == (batches, 1, heads * width)
    if not (whole and _is_same(layer.result.unflatten(2, (heads, width)).transpose(1, 2), query)):
        return None
    norm = _normalized(builder, origins, layer.x)
    x = builder.reshape(norm.x if norm else layer.x, (batches, 1, 1, 1, 1, layer.x.shape[2]))
    vectors = (x, *_gain_and_bias(norm)[: 1 + norm.centred]) if norm else (x,)
    epsilon = float(norm.epsilon if norm else 0)
    return ProjectedQuery(vectors, epsilon, layer.weight, layer.bias, layer.factor)


def _gain_and_bias(norm: Normalized) -> tuple[Expr, Expr]:
    gain = as_expr(1.0) if norm.gain is None else norm.gain
    return gain, as_expr(0.0) if norm.bias is None else norm.bias


def dequantized(origins: Origins, matrix: Tensor) -> Dequantized | None:
    origin = _origin_of(origins, matrix)
    return origin if isinstance(origin, Dequantized) and _is_same(origin.result, matrix) else None


def before_doubling(origins: Origins, image: Tensor) -> Tensor | None:
    origin = _origin_of(origins, image)
    return origin.x if isinstance(origin, Doubled) and _is_same(origin.result, image) else None


def _origin_of(origins: Origins, view: Tensor) -> _Origin:
    return next((each for each in origins if each and each.result.storage is view.storage), None)


def _normalized(builder: Builder, origins: Origins, rows: Tensor) -> Normalized | None:
    """The norm whose rows these are, or those of them that a slice has picked."""
    origin = _origin_of(origins, rows)
    if not isinstance(origin, Normalized) or not origin.result.is_contiguous:
        return None
    width, x = origin.result.shape[-1], origin.x
    if rows.shape[-1] != width or rows.offset % width or not rows.is_contiguous:
        return None
    picked = builder.reshape(x, (x.numel // width, width))
    picked = picked.narrow(0, rows.offset // width, rows.numel // width)
    return replace(origin, result=rows, x=picked)


def _is_same(one: Tensor, other: Tensor) -> bool:
    dims = zip(one.shape, one.strides, other.strides)
    same_strides = all(size == 1 or left == right for size, left, right in dims)
    return (one.shape, one.offset) == (other.shape, other.offset) and same_strides
