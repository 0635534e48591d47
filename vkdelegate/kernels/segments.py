"""Folds runs of rows into the rows that their keys name, in order and without atomics."""

from __future__ import annotations

from enum import IntEnum

from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import Chain
from vkdelegate.ir.expr import Expr
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import group_size

# One invocation walks a whole run, and lavapipe ends any shader's loops after 65,535 rounds.
_LONGEST_RUN = 1 << 14


class Fold(IntEnum):
    SUM = 0
    PRODUCT = 1
    MAXIMUM = 2
    MINIMUM = 3
    REPLACE = 4


def fold_rows(
    builder: Builder, totals: Tensor, keys: Tensor, values: Expr, fold: Fold, longest_run: int
) -> None:
    """Folds `values[i]` into `totals[keys[i]]`, for each `i` in turn.

    `totals` and `keys` are contiguous. Equal keys are neighbours, and at most `longest_run` of them
    are. A key outside `totals`, such as -1, is passed over.
    """
    if not totals.numel or not keys.numel:
        return
    own_bindings = 2 + totals.storage.is_narrowed
    source = builder.source(values, (keys.numel, *totals.shape[1:]), 1, own_bindings)
    length = keys.numel if longest_run <= _LONGEST_RUN else _LONGEST_RUN
    for start in range(0, keys.numel, length):
        span = start, min(length, keys.numel - start)
        _add(builder, totals, 0, keys.narrow(0, *span), source.narrowed(0, *span), fold)


def _add(
    builder: Builder, totals: Tensor, first_key: int, keys: Tensor, source: Chain, fold: Fold
) -> None:
    if totals.shape[0] > 1 and not builder.fits(totals):
        for start, length in halves(totals.shape[0]):
            _add(builder, totals.narrow(0, start, length), first_key + start, keys, source, fold)
    elif keys.numel > 1 and (builder.oversized_view(source) or not builder.fits(keys)):
        for span in halves(keys.numel):
            _add(builder, totals, first_key, keys.narrow(0, *span), source.narrowed(0, *span), fold)
    else:
        ((source,),) = builder.pieces(0, source)
        size = group_size(builder.features, 128)
        push = pushed(
            rows=source.rows, columns=source.columns, first_key=first_key, key_count=totals.shape[0]
        )
        step = Step(
            "segments",
            # Enough for one column each: fusion may still change how many the source has.
            ceil_div(source.rows * source.columns, size),
            {"GROUP_SIZE": size, "OPERATION": fold, "ON_FLOATS": totals.is_float},
            push,
            inputs={"keys": keys},
            outputs={"totals": totals},
            source=source,
            variant=fold.name.lower(),
        )
        builder.add(step)
