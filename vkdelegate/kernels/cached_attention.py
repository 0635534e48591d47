"""Launches attention to a cache of keys and values whose filled length only the GPU knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Position, call, cast, positions, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.attention import CacheUse, flash_attention
from vkdelegate.kernels.launch import (
    group_size,
    power_of_two_above,
    power_of_two_below,
)
from vkdelegate.kernels.operands import with_aligned_rows
from vkdelegate.kernels.projected_query import ProjectedQuery

WIDEST_HEAD = 512
_MOST_HELD = 8  # the shader needs teams of as many
_BUFFERS_TO_APPEND_WITH_A_BIAS = 5


def attend(
    builder: Builder, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, use: CacheUse
) -> Tensor:
    """Stores `key` and `value` in the dense `cache`, and attends to it.

    Operands are [batch, head, position, width]. The result is [batch, position, head, width].
    """
    width, value_width = cache.shape[4], value.shape[3]
    query, key, value = (_widened(builder, each, width) for each in (query, key, value))
    can_bind = use.bias is None or builder.features.max_buffers >= _BUFFERS_TO_APPEND_WITH_A_BIAS
    if query.shape[2] == 1 and can_bind:
        return _by_rows(builder, query, [key, value], cache, use).narrow(3, 0, value_width)
    for at, new in enumerate((key, value)):
        _store(builder, cache.select(2, at), new, use)
    return read(builder, query, cache, use, value_width)


def read(
    builder: Builder,
    query: Tensor,
    cache: Tensor,
    use: CacheUse,
    columns: int,
    made: ProjectedQuery | None = None,
) -> Tensor:
    """Attends to the dense `cache` as it is. The result has the values' first `columns`.

    `made` is another way to get the query.
    """
    query = _widened(builder, query, cache.shape[4])
    is_large = DType.FLOAT32.byte_size(query.numel) > builder.features.max_binding_bytes
    if is_large and query.shape[2] > 1:
        return _read_in_halves(builder, query, cache, use, columns)
    query = query if builder.fits(query) else builder.copy(query)
    if query.shape[2] >= builder.tuning.least_tiled_queries:
        keys, values = cache.select(2, 0), cache.select(2, 1)
        result = flash_attention(
            builder,
            query,
            keys,
            values.narrow(3, 0, columns) if columns % 8 == 0 else values,
            None,
            scale=use.scale,
            causal=use.is_causal,
            empty_is_zero=True,
            cached=use,
        )
        if result is not None:
            return result.transpose(1, 2).narrow(3, 0, columns)
    return _by_rows(builder, query, [], cache, use, made).narrow(3, 0, columns)


def _read_in_halves(
    builder: Builder, query: Tensor, cache: Tensor, use: CacheUse, columns: int
) -> Tensor:
    batches, heads, queries, _ = query.shape
    result = builder.empty((batches, queries, heads, columns), DType.FLOAT32)
    for start, length in halves(queries):
        later = replace(use, keys=where(use.keys > 0, use.keys + start, 0))
        own = query.narrow(2, start, length)
        part = read(builder, own, cache, later if use.is_causal else use, columns)
        builder.write(result.narrow(1, start, length), part)
    return result


def _widened(builder: Builder, tensor: Tensor, width: int) -> Tensor:
    """With zeros in the further columns."""
    return tensor if tensor.shape[3] == width else with_aligned_rows(builder, tensor, width, False)


def _by_rows(
    builder: Builder,
    query: Tensor,
    appended: list[Tensor],
    cache: Tensor,
    use: CacheUse,
    made: ProjectedQuery | None = None,
) -> Tensor:
    """A workgroup or more for each query and head. It can store a lone key and value itself."""
    (batches, heads, queries, width), (_, key_heads, _, capacity, _) = query.shape, cache.shape

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2).unflatten(2, (key_heads, tensor.shape[1] // key_heads, 1))

    rows, most_keys = batches * queries * heads, use.window or capacity
    constants = _layout(builder, rows, most_keys, width, use.is_causal)
    splits = constants["SPLITS"]
    columns = width if splits == 1 else width + 4
    result = builder.empty((batches, queries, heads, splits, columns), DType.FLOAT32)

    shader = "attention_cached"
    push = pushed(rows=rows, queries=queries, capacity=capacity, window=most_keys)
    inputs, outputs = ({}, {"cache": cache}) if appended else ({"cache": cache}, {})
    if use.bias is not None:
        shader += ".biased"
        inputs["bias"] = builder.contiguous(use.bias)
        push += pushed(distances=use.bias.shape[1])
    spare = builder.features.max_shared_bytes - _shared_bytes(constants)
    is_idle = rows * splits <= builder.tuning.cores
    parts: Sequence[Expr]
    if made and is_idle and (projecting := made.constants(builder, width, spare)):
        shader, parts = f"{shader}.projected", made.vectors
        inputs |= made.inputs
        constants |= projecting
        push += pushed(scale=use.scale * made.factor, epsilon=made.epsilon)
    else:
        parts = [by_group(query), *(cast(by_group(each), cache.dtype) for each in appended)]
        push += pushed(scale=use.scale)
    shape = batches, queries, key_heads, heads // key_heads, 1 + len(parts), parts[0].shape[-1]
    given = use.facts(Position(shape[5]), shape[2:4])
    for at, part in enumerate(parts, 1):
        given = where(Position(shape[4], 0, 2) < at, given, part)
    reserved = len(inputs | outputs) + 1 + bool(appended and cache.storage.is_narrowed)
    step = Step(
        shader,
        rows * splits,
        constants
        | {"HEADS": heads, "HEADS_PER_KEY_HEAD": heads // key_heads, "APPENDS": bool(appended)}
        | use.constants,
        push,
        inputs,
        outputs,
        source=builder.source(given, shape, 4, reserved),
        sink=sink_into(result, 4),
        variant=f"split {splits}" * (splits > 1),
        flops=2 * rows * most_keys * width,
    )
    builder.add(step)
    return result.select(3, 0) if splits == 1 else _merged(builder, result, width)


def _layout(builder: Builder, rows: int, keys: int, width: int, is_causal: bool) -> dict[str, int]:
    features, tuning = builder.features, builder.tuning
    per_split = tuning.cached_keys_per_split if is_causal else tuning.crossed_keys_per_split
    splits = min(ceil_div(keys, per_split), tuning.cores // rows, tuning.most_cache_splits) or 1
    affordable = power_of_two_below(tuning.filling_invocations // rows)
    useful = 256 if 2 * keys <= per_split * splits else 512  # few keys do not repay more teams
    constants = {
        "GROUP_SIZE": group_size(features, min(max(affordable, 128), useful)),
        "TEAM_SIZE": max(power_of_two_above(width // 4), _MOST_HELD),
        "HELD": _MOST_HELD if tuning.most_held_quads >= _MOST_HELD else 4,
        "SPLITS": splits,
        "WIDTH": width,
    }
    while _shared_bytes(constants) > features.max_shared_bytes:  # 128 fit on any device
        constants["GROUP_SIZE"] //= 2
    return constants


def _shared_bytes(constants: dict[str, int]) -> int:
    group, team, held = (constants[name] for name in ("GROUP_SIZE", "TEAM_SIZE", "HELD"))
    return 16 * constants["WIDTH"] + group // team * 4 * (held * (team + 2) + 2)


def _store(builder: Builder, target: Tensor, new: Tensor, use: CacheUse) -> None:
    """A call that fails leaves the cache as it was."""
    new = new.unsqueeze(1).unsqueeze(1)
    row, _, _, head, token, column = positions(new.shape)
    token = call("minimum", call("maximum", use.keys - 1, 0) + token, target.shape[2] - 1)
    place = [row if use.slots is None else use.slots, head, token, column]
    builder.put(target, place, where(use.keys > 0, new, builder.take(target, place)))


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
