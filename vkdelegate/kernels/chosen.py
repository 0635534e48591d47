"""Launches products in which each row chooses one of several matrices, as with experts."""

from __future__ import annotations

from dataclasses import replace

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, as_float, call, positions
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import gemm, packed
from vkdelegate.kernels.launch import power_of_two_above
from vkdelegate.kernels.operands import is_half, multiplies_in_half, room_for
from vkdelegate.kernels.projection import MOST_ROWS, Matrix, Mode, project
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.kernels.scan import scan
from vkdelegate.kernels.sort import argsort

_LEAST_BLOCK, _MOST_BLOCK = 16, 128  # rows
_OTHER_BINDINGS = 7  # that a tiled product may have beside its choices


def has_bindings(builder: Builder) -> bool:
    return builder.features.max_buffers > _OTHER_BINDINGS


def fits(builder: Builder, rows: int, count: int, width: int) -> bool:
    """Whether the blocks fit a binding, when their rows are this wide."""
    places = rows + count * _block_height(rows, count)
    return DType.FLOAT32.byte_size(places * width) <= builder.features.max_binding_bytes


def _block_height(rows: int, count: int) -> int:
    """About half of an even share, since each choice wastes part of a block."""
    return min(max(power_of_two_above(rows // (2 * count)), _LEAST_BLOCK), _MOST_BLOCK)


def multiply(builder: Builder, x: Tensor, matrices: Matrix, count: int, choices: Tensor) -> Expr:
    """[rows, N]: each row of `x` times the transpose of its own matrix.

    `x` is [tokens, slots, K], and `choices` holds a number below `count` for each of its rows. The
    matrices lie one below the other, and fit one binding.
    """
    rows, columns = choices.numel, matrices.codes.shape[0] // count
    if rows <= max(count, MOST_ROWS):  # few rows share a matrix
        result = builder.empty((rows, columns), DType.FLOAT32)
        values = builder.reshape(x, (rows, 1, x.shape[2]))
        project(builder, values, matrices, result, Mode.CHOSEN, choices.unsqueeze(1).unsqueeze(2))
        return result

    blocks = _Blocks(builder, choices, count)
    is_dense = matrices.format is matrices.codes.storage.dtype and matrices.codes.is_float
    may_round = is_half(matrices.codes) if is_dense else matrices.format is not DType.FLOAT4_E2M1
    half = may_round and multiplies_in_half(builder, x, matrices.codes)
    a = room_for(builder, x, (1, *blocks.rows.shape, x.shape[2]), half)
    row, slots = blocks.rows.unsqueeze(2), x.shape[1]
    builder.write(a, builder.take(x, [row // slots, row % slots, Position(x.shape[2])]))

    def choosing(step: Step) -> Step:
        numbers = as_float(blocks.choices.unsqueeze(1))
        step = step if is_dense else packed.decoding(step, matrices)
        return replace(
            step,
            constants=step.constants | {"CHOOSES": True},
            variant=f"{step.variant} chosen",
            source=builder.source(numbers, numbers.shape, 1, reserved=_OTHER_BINDINGS),
            source_reads=step.groups,
        )

    b = matrices.codes.unflatten(0, (count, columns)).unsqueeze(0)
    result = builder.empty((1, *blocks.rows.shape, columns), DType.FLOAT32)
    arithmetic = None if is_dense else packed.float_arithmetic(builder, a, matrices)
    gemm.multiply_adapted(builder, a, b, result, half, choosing, arithmetic)
    by_place = builder.reshape(result, (blocks.rows.numel, columns))
    return builder.take(by_place, [blocks.places.unsqueeze(1), Position(columns)])


class _Blocks:
    """The rows sorted into blocks of one height, each with a single choice.

    There are as many as any choices could need. Spare places repeat a row of the same choice, so
    they compute nothing new, and cannot overflow by themselves.
    """

    choices: Tensor  # of each block
    rows: Tensor  # at each place of each block
    places: Tensor  # of each row

    def __init__(self, builder: Builder, choices: Tensor, count: int) -> None:
        rows = choices.numel
        height = _block_height(rows, count)
        blocks = (rows + count * (height - 1)) // height
        order = argsort(builder, choices, rows, descending=False)
        is_chosen = builder.compute(call("equal", choices, Position(count, 0, 2)), DType.INT32)
        ranks = scan(builder, is_chosen, 1, Reduction.SUM)
        sizes = ranks.select(1, rows - 1)
        choice, other = positions((count, count))
        first_rows, first_blocks = (
            reduce(builder, each * (other < choice), [1], Reduction.SUM).select(1, 0)
            for each in (sizes, (sizes + (height - 1)) // height)
        )
        rank = builder.take(ranks, [choices, Position(rows)]) - 1
        places = builder.take(first_blocks, [choices]) * height + rank
        self.places = builder.compute(places, DType.INT32)

        # A block belongs to the last choice that has rows and starts no later than it does.
        starts = (first_blocks <= Position(blocks, 0, 2)) & (sizes > 0)
        latest = reduce(builder, starts * Position(count), [1], Reduction.MAXIMUM)
        self.choices = builder.compute(latest.select(1, 0), DType.INT32)
        first_row, first_block, size = (
            builder.take(each, [latest]) for each in (first_rows, first_blocks, sizes)
        )
        block, place = positions((blocks, height))
        rank = call("minimum", (block - first_block) * height + place, size - 1)
        self.rows = builder.compute(builder.take(order, [first_row + rank]), DType.INT32)
