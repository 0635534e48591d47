"""Attention with a cache of keys and values. backend/operators.py says what the arguments mean."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import cached_attention, rows
from vkdelegate.kernels.attention import CacheUse
from vkdelegate.kernels.operands import dense_with_aligned_rows
from vkdelegate.ops.arguments import along, as_tensor, require
from vkdelegate.ops.fused_operands import Origins, projected_query
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_LONGEST_CONTEXT = 1 << 23  # positions reach the shader as floats
_RANK = 6  # of what a `CacheUse` holds for each row
_TRAITS = Trait.LAYER | Trait.TAKES_INDICES | Trait.TAKES_SIZES


@operator("vkdelegate::attend", traits=Trait.MOVES | _TRAITS)
def attend(
    builder: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    start: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _check_operands(query, cache, start, softcap, slots)
    (batches, heads, queries, width), (count, key_heads, _, capacity, room) = (
        query.shape,
        cache.shape,
    )
    require(
        key.shape == (batches, key_heads, queries, width)
        and value.shape[:-1] == key.shape[:-1]
        and 0 < value.shape[3] <= room
        and all(each.is_float for each in (key, value)),
        "its operands' sizes or types disagree",
    )
    require(room % 4 == 0, "the width of the cache must be a multiple of 4")
    require(queries <= capacity, f"{queries} tokens do not fit in {capacity}")
    require(batches <= count, f"{batches} rows do not fit in {count} slots")
    require(window is None or window > 0, "the window must hold at least one token")
    require(sinks is None or (sinks.is_float and sinks.shape == (heads,)), "each head needs a sink")
    require(
        bias is None or (bias.is_float and bias.numel and bias.shape[:-1] == (heads,)),
        "the bias must be floats, by head and distance",
    )
    start = along(builder.reshape(start, [start.numel]), 0, _RANK)
    has_room = (start >= 0) & (start <= capacity - queries)
    problem = f"the tokens do not fit in the context of {capacity} that the model was exported with"
    keys, places = builder.checked(start + 1, has_room, problem), None
    if slots is not None:
        is_valid = _are_rising(builder, slots, count)
        if queries > 1 and batches > 1:  # a row that fails rewrites a slot, which must be its alone
            is_valid = rows.reduce(builder, is_valid, [0], rows.Reduction.MINIMUM)
        keys = builder.checked(
            keys, is_valid, f"the slots must rise, from 0 to at most {count - 1}"
        )
        places = where(is_valid, along(slots, 0, _RANK), Position(batches, 0, _RANK))
    window = window if window and window < capacity else 0
    use = CacheUse(keys, places, float(scale), True, window, softcap or 0.0, sinks, bias)

    cache = builder.contiguous(builder.overwritable(cache))
    stored = cache
    if cache.dtype is DType.FLOAT16 and key.dtype is not DType.FLOAT16:  # by precision="fp16"
        cache.storage.narrow()
        stored = Tensor(cache.storage, DType.FLOAT32, cache.shape, cache.strides, cache.offset)
    result = cached_attention.attend(builder, query, key, value, stored, use)
    return cache, as_tensor(builder, result, query.dtype)


@operator("vkdelegate::cross_attend", traits=_TRAITS)
def cross_attend(
    builder: Builder,
    query: Tensor,
    cache: Tensor,
    length: Tensor,
    scale: float,
    softcap: float | None,
    slots: Tensor | None,
    *,
    origins: Origins = (),
) -> Tensor:
    _check_operands(query, cache, length, softcap, slots)
    (batches, *_, width), (count, _, _, capacity, _) = query.shape, cache.shape
    length = along(builder.reshape(length, [length.numel]), 0, _RANK)
    problem = f"the encoder has not run, or has given other than 1 to {capacity} tokens"
    keys, places = builder.checked(length, (length > 0) & (length <= capacity), problem), None
    if slots is None:
        require(batches <= count, f"{batches} rows do not fit in {count} slots")
    else:
        slots = along(slots, 0, _RANK)
        problem = f"a slot is not from 0 to {count - 1}"
        places = builder.checked(slots, (slots >= 0) & (slots < count), problem)
    cache = dense_with_aligned_rows(builder, cache.narrow(4, 0, width), 4, half=False)
    use = CacheUse(keys, places, float(scale), False, softcap=softcap or 0.0)
    made = projected_query(builder, origins, query) if cache.shape[4] == width else None
    result = cached_attention.read(builder, query, cache, use, width, made)
    return as_tensor(builder, result, query.dtype)


def _check_operands(
    query: Tensor, cache: Tensor, positions: Tensor, softcap: float | None, slots: Tensor | None
) -> None:
    require(
        query.rank == 4 and cache.rank == 5 and query.numel and cache.numel,
        "it takes [batch, head, position, width], and a cache of five dimensions",
    )
    (batches, heads, _, width), (_, key_heads, parts, capacity, room) = query.shape, cache.shape
    require(
        heads % key_heads == 0 and parts == 2 and width <= room and query.is_float & cache.is_float,
        "its operands' sizes or types disagree",
    )
    widest = cached_attention.WIDEST_HEAD
    require(room <= widest, f"the width of a head must be at most {widest}")
    require(capacity <= _LONGEST_CONTEXT, f"a cache holds at most {_LONGEST_CONTEXT} tokens")
    require(
        positions.numel in (1, batches) and positions.dtype is DType.INT64,
        "it takes one int64 position, or one for each row",
    )
    require(
        slots is None or (slots.shape == (batches,) and slots.dtype is DType.INT64),
        "each row needs one int64 slot",
    )
    require(softcap is None or 1e-30 < softcap < 1e30, "the cap on scores must be above 0")


def _are_rising(builder: Builder, slots: Tensor, count: int) -> Expr:
    """For each row, whether its slot exists and follows the one before. Then no two share one."""
    own, row = along(slots, 0, _RANK), Position(slots.numel, 0, _RANK)
    exists = (own >= 0) & (own < count)
    if slots.numel == 1:
        return exists
    return exists & ((row < 1) | (builder.take(slots, [call("maximum", row - 1, 0)]) < own))
