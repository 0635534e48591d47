"""Launches the linear recurrence of state-space models and of the delta rule."""

from __future__ import annotations

from enum import IntEnum
from itertools import accumulate
from math import prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Position, Shape, call, where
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
    first = start.unsqueeze(1).unsqueeze(2).unsqueeze(3)
    position = where(first < 0, first, first + Position(count, 1, 4))
    parts = {"QUERIES": query, "KEYS": key, "DECAYS": decay, "VALUES": value}
    parts |= {"POSITION": position} | ({} if strength is None else {"STRENGTHS": strength})
    padded = {"QUERIES", "KEYS"} | ({"DECAYS"} if kind is _Decay.BY_COLUMN else set())
    records, starts = _records(builder, parts, padded, (batches, count))

    quads, wanted = ceil_div(width, 4), max(builder.tuning.most_held_quads // _HELD_ARRAYS, 1)
    constants = team_constants(builder.features, power_of_two_above(ceil_div(quads, wanted)))
    constants |= {"WIDTH": width, "ROWS": rows, "HEADS": heads, "RECORD": records.shape[2]}
    constants |= {"HEADS_PER_KEY": heads // key.shape[2], "CORRECTS": strength is not None}
    constants |= {"HELD": ceil_div(quads, constants["TEAM_SIZE"]), "DECAY": kind}
    constants |= {name: at for name, at in starts.items() if at}
    rates = None if rate is None else builder.source(rate, state.shape, 3, reserved=3)
    result = builder.empty(value.shape, DType.FLOAT32)
    for done in range(0, count, _MOST_TOKENS):
        length = min(count - done, _MOST_TOKENS)
        builder.add(
            Step(
                with_subgroups("recurrence", builder.features),
                team_groups(constants, batches * heads * rows),
                constants,
                pushed(batches=batches, count=length, batch_stride=records.strides[0]),
                inputs={"tokens": records.narrow(1, done, length)},
                outputs={"state": state},
                source=rates,
                sink=sink_into(result.narrow(1, done, length).unsqueeze(4), 4),
                variant=kind.name.lower().replace("_", " "),
                flops=8 * length * state.numel,
            )
        )
    return result


def _records(
    builder: Builder, parts: dict[str, Expr], padded: set[str], tokens: Shape
) -> tuple[Tensor, dict[str, int]]:
    """All that a token brings side by side, so that it takes one binding; and where each starts.

    Parts are [batch, token, head, width]. Zeros fill up the last quad of a `padded` one's heads.
    """
    shapes = {
        name: (part.shape[2], round_up(part.shape[3], 4 if name in padded else 1))
        for name, part in parts.items()
    }
    # Parts that share no binding's window are written in one stage.
    sizes = (round_up(prod(shape), BINDING_ALIGNMENT // 4) for shape in shapes.values())
    *starts, size = accumulate(sizes, initial=0)
    records = builder.empty((*tokens, size), DType.FLOAT32)
    for part, shape, start in zip(parts.values(), shapes.values(), starts, strict=True):
        target, width = records.narrow(2, start, prod(shape)).unflatten(2, shape), part.shape[3]
        builder.write(target.narrow(3, 0, width), part)
        builder.write(target.narrow(3, width, shape[1] - width), 0.0)
    return records, dict(zip(parts, starts, strict=True))
