"""Kernels that work along rows: reductions, softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from math import inf, prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import Chain, sink_into
from vkdelegate.ir.expr import Expr, Position, as_float, call, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div, round_up
from vkdelegate.kernels.launch import (
    group_size,
    power_of_two_above,
    team_constants,
    team_groups,
    with_subgroups,
)

_MOST_ADDED_PARTS = 16  # by an expression, which can become the source of what follows
_LONGEST_NORMALIZED_ROW = 1 << 17


class Reduction(IntEnum):
    SUM = 0
    PRODUCT = 1
    MAXIMUM = 2
    MINIMUM = 3


class Normalization(IntEnum):
    SOFTMAX = 0
    LOG_SOFTMAX = 1
    SAFE_SOFTMAX = 2  # a row that is all -inf becomes zeros
    LAYER_NORM = 3
    RMS_NORM = 4


def reduce(builder: Builder, value: Expr, dims: Sequence[int], reduction: Reduction) -> Tensor:
    """Reduces `dims`, which keep size 1. The result is float32 or int64, as `value` is."""
    dtype = DType.FLOAT32 if value.is_float else DType.INT64
    if not prod(value.shape[dim] for dim in dims):
        return builder.compute(int(reduction is Reduction.PRODUCT), dtype, _kept_shape(value, dims))
    result = builder.empty(_kept_shape(value, dims), dtype)
    _reduce_into(builder, _as_rows(builder, value, dims), _moved_last(result, dims), reduction)
    return result


def find(builder: Builder, value: Expr, dims: Sequence[int], reduction: Reduction) -> Tensor:
    """The row-major position over `dims` of the first maximum or minimum. They keep size 1."""
    result = builder.empty(_kept_shape(value, dims), DType.INT64)
    source = _as_rows(builder, value, dims)
    if builder.oversized_view(source):
        best = reduce(builder, value, dims, reduction)
        is_best = call("equal", value, best) | call("not_equal", value, value)
        column = _column_numbers(value.shape, dims)
        return reduce(builder, where(is_best, column, source.columns), dims, Reduction.MINIMUM)
    sink = sink_into(_moved_last(result, dims), result.rank, is_float=False)
    for piece, target in builder.pieces(source.row_rank, source, sink):
        _add_reduction(builder, piece, target, reduction, wants_column=True)
    return result


def normalize(
    builder: Builder, value: Expr, dims: Sequence[int], kind: Normalization, epsilon: float = 0.0
) -> Tensor:
    """Softmax, or a norm without its weights, over `dims`. The result is float32."""
    source = _as_rows(builder, as_float(value), dims)
    if _has_huge_rows(builder, source):
        return _normalize_in_passes(builder, as_float(value), dims, kind, epsilon)
    order = [dim for dim in range(len(value.shape)) if dim not in dims] + list(dims)
    result = builder.empty(value.shape, DType.FLOAT32, order)
    if not result.numel:
        return result
    features, tuning = builder.features, builder.tuning
    sink = sink_into(result.permute(order), source.row_rank)
    for piece, target in builder.pieces(source.row_rank, source, sink):
        rows, quads = piece.rows, ceil_div(piece.columns, 4)
        crowded = rows * quads > builder.tuning.filling_invocations
        constants = team_constants(
            features,
            power_of_two_above(
                ceil_div(quads, tuning.quads_when_crowded if crowded else tuning.quads_when_idle)
            ),
        )
        held = ceil_div(quads, constants["TEAM_SIZE"])
        fits = held <= builder.tuning.most_held_quads
        streamed = min(max(tuning.most_held_quads, 1), 4)
        constants |= {"KIND": kind, "HELD": held if fits else streamed, "FITS": fits}
        constants["IS_FULL"] = fits and piece.columns == 4 * held * constants["TEAM_SIZE"]
        push = pushed(rows=rows, columns=piece.columns, epsilon=float(epsilon))
        shader, groups = with_subgroups("normalize", features), team_groups(constants, rows)
        reads = 1 if fits else 3
        builder.add(
            Step(
                shader,
                groups,
                constants,
                push,
                source=piece,
                sink=target,
                source_reads=reads,
                variant=kind.name.lower(),
            )
        )
    return result


def _has_huge_rows(builder: Builder, source: Chain) -> bool:
    """Whether one workgroup would take too long over a row, or could not bind it."""
    if not source.rows:
        return False
    first_row = source.permuted(range(source.row_rank, len(source.shape)), 0)
    longest = min(_LONGEST_NORMALIZED_ROW, builder.features.max_binding_bytes // 8)
    return source.columns > longest or builder.oversized_view(first_row) is not None


def _normalize_in_passes(
    builder: Builder, x: Expr, dims: Sequence[int], kind: Normalization, epsilon: float
) -> Tensor:
    count = float(prod(x.shape[dim] for dim in dims))
    if kind is Normalization.LAYER_NORM:
        x = x - reduce(builder, x, dims, Reduction.SUM) / count
    if kind in (Normalization.LAYER_NORM, Normalization.RMS_NORM):
        spread = reduce(builder, x * x, dims, Reduction.SUM) / count
        return builder.compute(x * call("rsqrt", spread + epsilon), DType.FLOAT32)
    centre = reduce(builder, x, dims, Reduction.MAXIMUM)
    # As in glsl/normalize.comp: the difference may overflow, or be one of infinity.
    weights = where(x < centre - 128.0, 0.0, call("exp", x - centre))
    total = reduce(builder, weights, dims, Reduction.SUM)
    result = weights / total
    if kind is Normalization.LOG_SOFTMAX:
        result = x - centre - call("log", total)
    elif kind is Normalization.SAFE_SOFTMAX:
        result = where(call("equal", centre, -inf), 0.0, result)
    return builder.compute(result, DType.FLOAT32)


def _kept_shape(value: Expr, dims: Sequence[int]) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(value.shape)]


def _moved_last(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    return tensor.permute([dim for dim in range(tensor.rank) if dim not in dims] + list(dims))


def _as_rows(builder: Builder, value: Expr, dims: Sequence[int]) -> Chain:
    kept = [dim for dim in range(len(value.shape)) if dim not in dims]
    return builder.source(value, value.shape, 0).permuted([*kept, *dims], len(kept))


def _column_numbers(shape: Sequence[int], dims: Sequence[int]) -> Expr:
    number: Expr = Position(shape[dims[0]], dims[0], len(shape))
    for dim in dims[1:]:
        number = number * shape[dim] + Position(shape[dim], dim, len(shape))
    return number


def _reduce_into(builder: Builder, source: Chain, target: Tensor, reduction: Reduction) -> None:
    if not target.numel:
        return
    rows_shape, rank = source.shape[: source.row_rank], source.row_rank
    if view := builder.oversized_view(source):
        dim = max(
            range(len(source.shape)), key=lambda at: (source.shape[at] - 1) * view.strides[at]
        )
        if dim < rank:
            for span in halves(source.shape[dim]):
                _reduce_into(
                    builder, source.narrowed(dim, *span), target.narrow(dim, *span), reduction
                )
            return
        partial = builder.empty((*rows_shape, 2), target.dtype)
        for at, span in enumerate(halves(source.shape[dim])):
            _reduce_into(builder, source.narrowed(dim, *span), partial.narrow(-1, at, 1), reduction)
    elif (parts := _parts(builder, source)) > 1:
        partial = builder.empty((*rows_shape, parts), target.dtype)
        _add_reduction(builder, source, sink_into(partial, rank + 1, partial.is_float), reduction)
        if reduction is Reduction.SUM and parts <= _MOST_ADDED_PARTS:
            shares: list[Expr] = [
                builder.reshape(partial.select(-1, at), target.shape) for at in range(parts)
            ]
            builder.write(target, sum(shares[1:], shares[0]))
            return
    else:
        sink = sink_into(target, target.rank, target.is_float)
        for piece, part in builder.pieces(rank, source, sink):
            _add_reduction(builder, piece, part, reduction)
        return
    _reduce_into(builder, builder.source(partial, partial.shape, rank), target, reduction)


def _is_interleaved(source: Chain) -> bool:
    """Whether memory is contiguous from row to row rather than along a row."""
    chain = source.coalesced()
    views = chain.code.loads
    along = any(view.strides[-1:] == (1,) for view in views) and chain.columns > 1
    return (
        chain.rows >= 8
        and not along
        and any(view.strides[chain.row_rank - 1] == 1 for view in views)
    )


def _largest_team(builder: Builder, source: Chain) -> int:
    return group_size(builder.features) // (16 if _is_interleaved(source) else 1)


def _parts(builder: Builder, source: Chain) -> int:
    """Into how many parts to cut long rows, when there are too few to occupy the device."""
    team = _largest_team(builder, source)
    longest = team * builder.tuning.longest_serial_run
    if source.columns <= longest:
        return 1
    wanted = builder.tuning.filling_invocations // (source.rows * team)
    # Long serial sums also lose precision.
    needed = ceil_div(source.columns, longest * 16)
    return max(min(wanted, source.columns // (team * 16)), needed)


def _add_reduction(
    builder: Builder, source: Chain, sink: Chain, reduction: Reduction, wants_column: bool = False
) -> None:
    if not source.rows:
        return
    features, parts = builder.features, sink.rows // source.rows
    length = round_up(ceil_div(source.columns, parts), 4)
    crowded = sink.rows * length > 16 * builder.tuning.filling_invocations
    team = min(
        power_of_two_above(ceil_div(length, 16 if crowded else 4)), _largest_team(builder, source)
    )
    constants = team_constants(features, team, _is_interleaved(source))
    constants |= {
        "OPERATION": reduction,
        "ON_FLOATS": source.code.instructions[-1].is_float,
        "WANTS_COLUMN": wants_column,
    }
    push = pushed(rows=source.rows, columns=source.columns, parts=parts, part_length=length)
    shader, groups = with_subgroups("reduce", features), team_groups(constants, sink.rows)
    builder.add(
        Step(
            shader,
            groups,
            constants,
            push,
            source=source,
            sink=sink,
            variant=reduction.name.lower(),
        )
    )
