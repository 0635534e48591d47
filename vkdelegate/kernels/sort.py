"""Stable sorting along the last dimension.

The kernels only sort distinct int64 keys: 32 bits that order the values, above each one's position.
"""

from __future__ import annotations

from itertools import pairwise

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Position, call, cast, positions
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Tensor, ceil_div
from vkdelegate.kernels.launch import group_size, power_of_two_above

_LONGEST_RUN = 2048  # its keys fill the shared memory that every device has
_MERGED_AT_ONCE = 8
_KEY_BYTES = 8


def argsort(builder: Builder, x: Tensor, count: int, descending: bool) -> Tensor:
    """The positions of the first `count` elements in each sorted row. NaN is the greatest."""
    if not x.numel or not count:
        return builder.empty((*x.shape[:-1], count), DType.INT64)
    if x.dtype is not DType.INT64:
        return _order(builder, call("sort_key", x) if x.is_float else x, count, descending)
    # Order by the low words, which are unsigned, and then stably by the high words.
    by_low = _order(builder, cast(call("xor", x, 1 << 31), DType.INT32), x.shape[-1], descending)
    high = call("shift_right", pick(builder, x, by_low), 32)
    return pick(builder, by_low, _order(builder, high, count, descending))


def pick(builder: Builder, x: Tensor, columns: Expr) -> Tensor:
    """The elements at these columns of each row."""
    shape = (*x.shape[:-1], columns.shape[-1])
    return builder.compute(builder.take(x, [*positions(shape)[:-1], columns]), x.dtype, shape)


def _order(builder: Builder, ranks: Expr, count: int, descending: bool) -> Tensor:
    """`ranks` must fit in int32."""
    rank = len(ranks.shape)
    high = call("shift_left", call("xor", ranks, -1) if descending else ranks, 32)
    keys = high | Position(ranks.shape[-1], rank - 1, rank)
    least = _least(builder, builder.compute(keys, DType.INT64, order=range(rank)), count)
    return builder.compute(least & 0xFFFFFFFF, DType.INT64)


def _least(builder: Builder, keys: Tensor, count: int) -> Tensor:
    """The `count` least keys of each row, in order."""
    longest = (builder.features.max_binding_bytes - 2 * BINDING_ALIGNMENT) // _KEY_BYTES
    if keys.shape[-1] > longest:
        return _sort_in_windows(builder, keys, longest // 2).narrow(-1, 0, count)
    while keys.shape[-1] > _LONGEST_RUN and count <= _LONGEST_RUN // 4:
        keys = _sort_runs(builder, keys, count)  # what is not among a run's least is out
    keys, run_length = _sort_runs(builder, keys, count), min(count, _LONGEST_RUN)
    while run_length < keys.shape[-1]:
        keys, run_length = _merge_runs(builder, keys, run_length), run_length * _MERGED_AT_ONCE
    return keys.narrow(-1, 0, count)


def _sort_in_windows(builder: Builder, keys: Tensor, block: int) -> Tensor:
    """For rows that exceed a binding: an odd-even transposition sort of whole blocks."""
    length = keys.shape[-1]
    for turn in range(ceil_div(length, block)):
        edges = sorted({0, *range(turn % 2 * block, length, 2 * block), length})
        result = builder.empty(keys.shape, DType.INT64)
        for start, end in pairwise(edges):
            window = _least(builder, keys.narrow(-1, start, end - start), end - start)
            builder.write(result.narrow(-1, start, end - start), window)
        keys = result
    return keys


def _sort_runs(builder: Builder, keys: Tensor, count: int) -> Tensor:
    """At most the `count` least keys of each run, in order, one run after another."""
    columns, rank = keys.shape[-1], keys.rank - 1
    run_length = min(power_of_two_above(columns), _LONGEST_RUN)
    runs, kept = ceil_div(columns, run_length), min(count, run_length)
    width = (runs - 1) * kept + min(kept, columns - (runs - 1) * run_length)
    size = group_size(builder.features, min(max(run_length // 2, 128), 512))
    held = max(run_length, 2 * size)
    result = builder.empty((*keys.shape[:-1], width), DType.INT64)
    chains = builder.source(keys, keys.shape, rank), sink_into(result, rank, is_float=False)
    for source, sink in builder.pieces(rank, *chains):
        builder.add(
            Step(
                "sort_runs",
                ceil_div(source.rows * runs, held // run_length),
                {"GROUP_SIZE": size, "RUN_LENGTH": run_length, "HELD": held},
                pushed(rows=source.rows, columns=columns, runs_per_row=runs, kept=kept),
                source=source,
                sink=sink,
            )
        )
    return result


def _merge_runs(builder: Builder, keys: Tensor, run_length: int) -> Tensor:
    columns, rank, size = keys.shape[-1], keys.rank - 1, group_size(builder.features)
    ways = min(ceil_div(columns, run_length), _MERGED_AT_ONCE)
    result = builder.empty(keys.shape, DType.INT64)
    chains = builder.source(keys, keys.shape, rank), sink_into(result, rank, is_float=False)
    for source, sink in builder.pieces(rank, *chains):
        builder.add(
            Step(
                "merge_runs",
                ceil_div(source.rows * columns, size),
                {"GROUP_SIZE": size},
                pushed(rows=source.rows, columns=columns, run_length=run_length, ways=ways),
                source=source,
                sink=sink,
                source_reads=ways * run_length.bit_length(),
            )
        )
    return result
