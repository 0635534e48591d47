"""Layers of language models whose memory is a recurrence. backend/recurrence.py defines them."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import call
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import recurrence
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


# The state keeps float32, as all does that is made of its own past. BOUNDED keeps that from
# spreading to the weights of the next product.
@operator("vkdelegate::recur", traits=Trait.LAYER | Trait.BOUNDED | Trait.TAKES_INDICES)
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
) -> tuple[Tensor, Tensor]:
    floats = [each for each in (query, key, value, step, strength, state) if each is not None]
    require(
        all(each.rank == 4 and each.numel and each.is_float for each in floats),
        "it takes floats of four dimensions",
    )
    (batches, count, heads, rows), (_, _, key_heads, width) = value.shape, key.shape
    require(
        query.shape == key.shape == (batches, count, key_heads, width)
        and heads % key_heads == 0
        and state.shape == (batches, heads, rows, width)
        and step.shape[:3] == (batches, count, heads)
        and step.shape[3] in ((1, width) if rate is None else (rows,))
        and (rate is None or rate.shape == (heads, rows, width))
        and (strength is None or strength.shape == (batches, count, heads, 1)),
        "its operands' sizes disagree",
    )
    require(start.shape == (batches,) and start.dtype is DType.INT64, "a row's start is one int64")
    require(width <= recurrence.WIDEST_STATE, f"a key is at most {recurrence.WIDEST_STATE} wide")
    state = builder.overwritable(state)
    state = state if state.is_contiguous and not state.offset else builder.copy(state)
    result = recurrence.recur(builder, query, key, value, step, rate, strength, state, start)
    return state, as_tensor(builder, result, value.dtype)


@operator("vkdelegate::resume", traits=Trait.TAKES_INDICES | Trait.TAKES_SIZES)
def resume(
    builder: Builder, tokens: Tensor, start: Tensor, position: Tensor, context: int
) -> Tensor:
    require(tokens.rank == 2 and start.shape == position.shape, "its operands' sizes disagree")
    require(start.dtype is position.dtype is DType.INT64, "positions are int64")
    has_room = (start >= 0) & (start <= context - tokens.shape[1])
    follows = call("equal", start, 0) | call("equal", start, position)
    no_room = f"the tokens do not fit in the context of {context} that the model was exported with"
    astray = "this model's memory only goes forward, so start must be 0, or what position() returns"
    following = builder.checked(start + 1, follows | call("equal", has_room, 0), astray)
    return builder.compute(builder.checked(following, has_room, no_room) - 1, DType.INT64)
