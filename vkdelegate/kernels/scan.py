"""Running totals along a dimension."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Position, call, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import group_size, power_of_two_above, team_constants, team_groups
from vkdelegate.kernels.rows import Reduction

_MOST_TILES = 16  # that one team walks in turn; longer rows are cut into parts
_PART_TILES = 2
_INTERLEAVED_TEAMS = 16

_COMBINE = {
    Reduction.SUM: "add",
    Reduction.PRODUCT: "multiply",
    Reduction.MAXIMUM: "maximum",
    Reduction.MINIMUM: "minimum",
}


def scan(builder: Builder, x: Tensor, dim: int, reduction: Reduction) -> Tensor:
    """Each element's total with those before it. The result is float32 or int64, as `x` is."""
    dtype = DType.FLOAT32 if x.is_float else DType.INT64
    order = [*(other for other in x.order if other != dim), dim]
    limit = builder.features.max_binding_bytes
    # In a tensor that exceeds a binding, even a short stretch of a strided row may do so too.
    is_huge = dtype.byte_size(x.numel) > limit or not builder.fits(x)
    if is_huge and x.strides[dim] != 1:
        x = builder.copy(x, order)
    result = builder.empty(x.shape, dtype, order if is_huge else x.order)
    if not x.numel:
        return result
    rows, target = x.permute(order), result.permute(order)
    tile = 4 * _team_size(builder, rows)
    length = min(tile * _MOST_TILES, limit // dtype.byte_size(2))
    if x.shape[dim] <= length:
        _scan_rows(builder, rows, target, reduction)
        return result

    # Scan the parts, then their totals, and give each part the total of those before it.
    length = min(length, tile * _PART_TILES)
    parts = (x.shape[dim] - 1) // length  # those that another follows
    heads = [
        each.narrow(-1, 0, parts * length).unflatten(-1, (parts, length)) for each in (rows, target)
    ]
    tails = [
        each.narrow(-1, parts * length, x.shape[dim] - parts * length) for each in (rows, target)
    ]
    for source, sink in (heads, tails):
        _scan_rows(builder, source, sink, reduction)
    totals = scan(builder, heads[1].select(-1, -1), x.rank - 1, reduction)
    at = [Position(x.shape[each], each, x.rank) for each in order]
    part = at[-1] // length
    carry = builder.take(totals, [*at[:-1], call("maximum", part - 1, 0)])
    carried = call(_COMBINE[reduction], carry, result)
    return builder.compute(where(part < 1, result, carried), result.dtype)


def _is_interleaved(rows: Tensor) -> bool:
    """Whether memory is contiguous from row to row rather than along a row."""
    return rows.strides[-1] != 1 and any(
        stride == 1 and size >= 8 for size, stride in zip(rows.shape, rows.strides, strict=True)
    )


def _team_size(builder: Builder, rows: Tensor) -> int:
    largest = group_size(builder.features) // (_INTERLEAVED_TEAMS if _is_interleaved(rows) else 1)
    return min(power_of_two_above(ceil_div(rows.shape[-1], 4)), largest)


def _scan_rows(builder: Builder, rows: Tensor, target: Tensor, reduction: Reduction) -> None:
    rank = rows.rank - 1
    constants = team_constants(builder.features, _team_size(builder, rows), _is_interleaved(rows))
    constants |= {"OPERATION": reduction, "ON_FLOATS": rows.is_float}
    chains = builder.source(rows, rows.shape, rank), sink_into(target, rank, rows.is_float)
    for source, sink in builder.pieces(rank, *chains):
        builder.add(
            Step(
                "scan",
                team_groups(constants, source.rows),
                constants,
                pushed(rows=source.rows, columns=source.columns),
                source=source,
                sink=sink,
                variant=reduction.name.lower(),
            )
        )
