"""Launches the linear recurrence of state-space models and of the delta rule."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from itertools import accumulate
from math import prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Shape, call, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Tensor, ceil_div, round_up
from vkdelegate.kernels.launch import (
    power_of_two_above,
    team_constants,
    team_groups,
    with_subgroups,
)

WIDEST_STATE = 1024
_MOST_TOKENS = 512  # of one launch: lavapipe ends any shader's loops after 65,535 rounds
_HELD_ARRAYS = 4  # the state, the rates, a key and a query


class _Decay(IntEnum):
    BY_HEAD = 0
    BY_COLUMN = 1
    BY_RATE = 2


def recur(
    builder: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    rate: Tensor | None,
    strength: Tensor | None,
    state: Tensor,
    start: Tensor,
) -> Tensor:
    """Updates the dense `state` in place. backend/recurrence.py has the operands' shapes."""
    (batches, count, heads, rows), width = value.shape, state.shape[3]
    decay: Expr
    if rate is not None:
        kind, decay = _Decay.BY_RATE, step
    else:
        kind, decay = _Decay.BY_COLUMN if step.shape[3] > 1 else _Decay.BY_HEAD, call("exp", step)
    parts = {"QUERIES": query, "KEYS": key, "DECAYS": decay, "VALUES": value}
    parts |= {} if strength is None else {"STRENGTHS": strength}
    padded = {"QUERIES", "KEYS"} | ({"DECAYS"} if kind is _Decay.BY_COLUMN else set())
    records, starts = _records(builder, parts, padded, (batches, count))

    bindable = builder.features.max_binding_bytes // DType.FLOAT32.byte_size(records.shape[2])
    most_tokens = min(max(bindable, 1), _MOST_TOKENS)
    # Launches hand on a copy, since the state itself may be narrower, or have to stay as it is.
    is_cut, first, carried = count > most_tokens, start.unflatten(0, (batches, 1, 1, 1)), state
    if is_cut:
        carried = builder.compute(where(first > 0, state, 0.0), DType.FLOAT32, order=range(4))
    builder.write(records.select(2, starts["POSITION"]), 1.0 if is_cut else start.unsqueeze(1))

    quads, wanted = ceil_div(width, 4), max(builder.tuning.most_held_quads // _HELD_ARRAYS, 1)
    constants = team_constants(builder.features, power_of_two_above(ceil_div(quads, wanted)))
    constants |= {"WIDTH": width, "ROWS": rows, "HEADS": heads, "RECORD": records.shape[2]}
    constants |= {"HEADS_PER_KEY": heads // key.shape[2], "CORRECTS": strength is not None}
    constants |= {"HELD": ceil_div(quads, constants["TEAM_SIZE"]), "DECAY": kind}
    constants |= {name: at for name, at in starts.items() if at}
    result = builder.empty(value.shape, DType.FLOAT32)
    for done in range(0, count, most_tokens):
        span = 1, done, min(count - done, most_tokens)
        whole = records.narrow(*span), carried, result.narrow(*span)
        for tokens, held, target in _by_batch(builder, *whole):
            launch = Step(
                with_subgroups("recurrence", builder.features),
                team_groups(constants, held.numel // width),
                constants,
                pushed(batches=held.shape[0], count=span[2], batch_stride=records.strides[0]),
                inputs={"tokens": tokens},
                outputs={"state": held},
                source=None if rate is None else builder.source(rate, held.shape, 3, reserved=3),
                sink=sink_into(target.unsqueeze(4), 4),
                variant=kind.name.lower().replace("_", " "),
                flops=8 * span[2] * held.numel,
            )
            builder.add(launch)
    if is_cut:
        builder.write(state, where(first < 0, state, carried))
    return result


def _by_batch(builder: Builder, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts them along their first dimension until each fits a binding."""
    batches = tensors[0].shape[0]
    if batches == 1 or builder.fits(*tensors):
        yield tensors
        return
    for span in halves(batches):
        yield from _by_batch(builder, *(each.narrow(0, *span) for each in tensors))


def _records(
    builder: Builder, parts: dict[str, Expr], padded: set[str], tokens: Shape
) -> tuple[Tensor, dict[str, int]]:
    """All that a token brings side by side, so that it takes one binding; and where each starts.

    Parts are [batch, token, head, width]. Zeros fill up the last quad of a `padded` one's heads.
    Room for the POSITION comes last, and is left to the caller.
    """
    shapes = {
        name: (part.shape[2], round_up(part.shape[3], 4 if name in padded else 1))
        for name, part in parts.items()
    }
    # Parts that share no binding's window are written in one stage.
    unit = BINDING_ALIGNMENT // 4
    sizes = (round_up(prod(shape), unit) for shape in shapes.values())
    *starts, end = accumulate(sizes, initial=0)
    records = builder.empty((*tokens, end + unit), DType.FLOAT32)
    for part, shape, start in zip(parts.values(), shapes.values(), starts, strict=True):
        target, width = records.narrow(2, start, prod(shape)).unflatten(2, shape), part.shape[3]
        builder.write(target.narrow(3, 0, width), part)
        builder.write(target.narrow(3, width, shape[1] - width), 0.0)
    return records, dict(zip(parts, starts, strict=True)) | {"POSITION": end}
