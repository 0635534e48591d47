"""Launches attention to a cache of keys and values whose filled length only the GPU knows."""

from __future__ import annotations

from functools import reduce

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Position, as_float, call, cast, positions, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.attention import flash_attention
from vkdelegate.kernels.launch import (
    group_size,
    power_of_two_above,
    power_of_two_below,
    with_subgroups,
)

WIDEST_HEAD = 512
_MOST_HELD = 8  # the shader needs as many teams


def attend(
    builder: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    start: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Stores `key` and `value` in the dense `cache` from `start` on, and attends to it.

    Operands are [batch, head, position, width]. The result is [batch, position, head, width].
    """
    queries, capacity = query.shape[2], cache.shape[3]
    has_room = (start >= 0) & (start <= capacity - queries)
    problem = f"the tokens do not fit in the context of {capacity} that the model was exported with"
    filled = builder.checked(start + 1, has_room, problem)
    if queries == 1:
        return _by_rows(builder, query, [key, value], cache, filled, scale, window)
    keys, values = cache.select(2, 0), cache.select(2, 1)
    _store(builder, keys, key, filled)
    _store(builder, values, value, filled)
    if queries >= builder.tuning.least_tiled_queries:
        result = flash_attention(
            builder,
            query,
            keys,
            values,
            None,
            scale=scale,
            causal=True,
            empty_is_zero=True,
            past=as_float(call("maximum", filled - 1, 0)),
            window=window if window < capacity else 0,
        )
        if result is not None:
            return result.transpose(1, 2)
    return _by_rows(builder, query, [], cache, filled, scale, window)


def _by_rows(
    builder: Builder,
    query: Tensor,
    appended: list[Tensor],
    cache: Tensor,
    filled: Expr,
    scale: float,
    window: int,
) -> Tensor:
    """A workgroup or more for each query and head. It can store a lone key and value itself."""
    features, tuning = builder.features, builder.tuning
    (batches, heads, queries, width), (_, key_heads, _, capacity, _) = query.shape, cache.shape

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2).unflatten(2, (key_heads, tensor.shape[1] // key_heads, 1))

    parts: list[Expr] = [as_float(filled), by_group(query)]
    parts += [cast(by_group(each), cache.dtype) for each in appended]
    given = parts[0]
    for at, part in enumerate(parts[1:], 1):
        given = where(Position(len(parts), 0, 2) < at, given, part)

    rows = batches * queries * heads
    most_keys = min(capacity, window)
    wanted_splits = ceil_div(most_keys, tuning.cached_keys_per_split)
    splits = min(wanted_splits, tuning.cores // rows, tuning.most_cache_splits) or 1
    held = min(power_of_two_below(tuning.most_held_quads), _MOST_HELD)
    teams = max(power_of_two_above(width // 4), _MOST_HELD)
    size = group_size(features, 512 if rows <= tuning.cores else 128)
    columns = width if splits == 1 else width + 4
    result = builder.empty((batches, queries, heads, splits, columns), DType.FLOAT32)
    step = Step(
        with_subgroups("attention_cached", features),
        rows * splits,
        {"GROUP_SIZE": size, "TEAM_SIZE": size // teams, "INTERLEAVED": True}
        | {"WIDTH": width, "HEADS": heads, "HEADS_PER_KEY_HEAD": heads // key_heads}
        | {"HELD": held, "SPLITS": splits, "APPENDS": bool(appended)},
        pushed(rows=rows, queries=queries, capacity=capacity, window=most_keys, scale=scale),
        outputs={"cache": cache},
        source=builder.source(given, given.shape, 4, reserved=2 + cache.storage.is_narrowed),
        sink=sink_into(result, 4),
        variant=f"split {splits}" * (splits > 1),
        flops=2 * rows * most_keys * width,
    )
    builder.add(step)
    return result.select(3, 0) if splits == 1 else _merged(builder, result, width)


def _store(builder: Builder, target: Tensor, new: Tensor, filled: Expr) -> None:
    """A call that has no room leaves the cache as it was."""
    batch, head, token, column = positions(new.shape)
    token = call("minimum", call("maximum", filled - 1, 0) + token, target.shape[2] - 1)
    place = [batch, head, token, column]
    builder.put(target, place, where(filled > 0, new, builder.take(target, place)))


def _merged(builder: Builder, shares: Tensor, width: int) -> Tensor:
    """Element-wise, so that it can become the source of the projection that follows."""
    each = [shares.select(3, split) for split in range(shares.shape[3])]
    peaks: list[Expr] = [share.narrow(3, width, 1) for share in each]
    highest = reduce(lambda a, b: call("maximum", a, b), peaks)
    weights = [call("exp", peak - highest) for peak in peaks]

    def total(start: int, length: int) -> Expr:
        terms = [share.narrow(3, start, length) * weight for share, weight in zip(each, weights)]
        return sum(terms[1:], terms[0])

    return builder.compute(total(0, width) / total(width + 1, 1), DType.FLOAT32, order=range(4))
