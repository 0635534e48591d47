"""Launches flash attention, which never stores the matrix of scores."""

from __future__ import annotations

import struct
from dataclasses import astuple, dataclass
from math import gcd, prod

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Features, Target
from vkdelegate.format.tuning import AttentionTile, PortableAttentionTile
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import Chain, sink_into
from vkdelegate.ir.expr import Expr, Shape, as_float, clamp, positions, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div, round_up
from vkdelegate.kernels.launch import dividends_below, power_of_two_below
from vkdelegate.kernels.operands import multiplies_in_half, row_strides, with_aligned_rows
from vkdelegate.kernels.tiles import unrolled_chunks

_WIDEST_HEAD = 256
_MASK_COST = 16  # in ordinary reads: few invocations work a mask out, and the rest wait for them
_OWN_BINDINGS = 4
_VARIANTS = (("TWO_LOOPS", "long"), ("CACHED", "cached"))


@dataclass(frozen=True)
class CacheUse:
    """How queries attend to a cache.

    `keys` and `slots` are in range. They have six dimensions, and vary only along the batch.
    """

    keys: Expr  # how many the first query has, or 0 in a call that fails
    slots: Expr | None
    scale: float
    is_causal: bool  # each query has one key more than the last
    window: int = 0  # how many of its latest keys a query sees. 0 is all.
    softcap: float = 0.0
    sinks: Tensor | None = None  # [head]
    bias: Tensor | None = None  # [head, distance]

    @property
    def distances(self) -> int:
        """How far back the first of four keys can lie before all four have the last bias."""
        return 0 if self.bias is None else self.bias.shape[1] + 3

    @property
    def constants(self) -> dict[str, int]:
        return {
            "CAUSAL": self.is_causal,
            "CAP_BITS": int.from_bytes(struct.pack("<f", self.softcap), "little"),
            "HAS_SLOTS": self.slots is not None,
            "HAS_SINKS": self.sinks is not None,
        }

    def facts(self, column: Expr, heads: tuple[int, int]) -> Expr:
        """What the shaders find in a row's first columns. Heads span the two middle dimensions."""
        facts = as_float(self.keys)
        if self.slots is not None:
            facts = where(column < 1, facts, as_float(self.slots))
        if self.sinks is not None:
            facts = where(column < 2, facts, self.sinks.unflatten(0, (*heads, 1, 1)))
        return facts


def flash_attention(
    builder: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Expr | None,
    *,
    scale: float,
    causal: bool,
    empty_is_zero: bool,
    cached: CacheUse | None = None,
) -> Tensor | None:
    """Attention over [batch, head, position, width], or None if it is beyond this kernel.

    Without a bias, the keys and values may be `cached`. Their first dimension is then the slot.
    """
    features, window = builder.features, cached.window if cached else 0
    (batches, heads, queries, _), (*_, keys, width) = query.shape, value.shape
    # Heads lie side by side, as the projection that follows wants them.
    result = builder.empty((batches, heads, queries, width), DType.FLOAT32, (0, 2, 1, 3))
    bindable = (bias is None and cached is None) or features.max_buffers > _OWN_BINDINGS + 1
    if (
        max(query.shape[3], width) > _WIDEST_HEAD
        or not bindable
        or not builder.fits(query, key, value, result)
    ):
        return None
    mask = None if bias is None else _mask_source(builder, bias, (batches, heads, queries, keys))
    if mask and builder.oversized_view(mask):
        return None

    constants = None
    if multiplies_in_half(builder, query, key, value):
        plain = mask is None and not causal and not cached
        suitable = _tiles(
            builder.target, batches * heads * queries, keys, (query.shape[3], width), plain
        )
        options = (
            _cooperative_constants(tile, features, query.shape[3], width) for tile in suitable
        )
        if constants := next(filter(None, options), None):
            is_long = keys >= builder.tuning.keys_for_two_loops and not window
            constants["TWO_LOOPS"] = is_long
            constants["ALL_OPEN"] = is_long and plain and keys % constants["TILE_KEYS"] == 0
    half = constants is not None
    constants = constants or portable_tiling(
        builder.target, batches * heads, queries, query.shape[3], width
    )
    if constants is None:
        return None
    query, key, value = (
        with_aligned_rows(builder, each, 8 if half else 4, half) for each in (query, key, value)
    )
    constants |= {
        "KEY_WIDTH": key.shape[3],
        "VALUE_WIDTH": value.shape[3],
        "RESULT_WIDTH": width,
        "CAUSAL": causal,
        "MASKED": mask is not None,
        "MASKS_BY_KEY": bias is not None and bias.shape[2] == 1,
        "EMPTY_IS_ZERO": empty_is_zero,
        "CACHED": cached is not None,
        "WINDOW": window,
    }
    if cached:
        constants |= cached.constants
        constants["DISTANCES"] = cached.distances
    inputs = {"query": query, "key": key, "value": value}
    push = pushed(
        batches=batches,
        heads=heads,
        heads_per_key_head=heads // key.shape[1],
        queries=queries,
        keys=keys,
        scale=scale,
    )
    groups = batches * heads * ceil_div(queries, constants["TILE_QUERIES"])
    tile_name = f"{constants['TILE_QUERIES']}x{constants['TILE_KEYS']}"
    step = Step(
        _cooperative_shader(features) if half else "attention_portable",
        groups,
        constants | dividends_below(groups),
        push + [row_strides(name, tensor) for name, tensor in inputs.items()],
        inputs,
        source=_facts_and_bias(builder, cached, batches, heads) if cached else mask,
        sink=sink_into(result, 3),
        source_reads=_MASK_COST,
        variant=" ".join([tile_name, *[word for name, word in _VARIANTS if constants.get(name)]]),
        flops=2 * batches * heads * queries * keys * (key.shape[3] + width) // (2 if causal else 1),
    )
    builder.add(step)
    return result


def _mask_source(builder: Builder, bias: Expr, shape: Shape) -> Chain:
    """A small mask is copied to rows of whole quads, which the kernel reads four times as fast."""
    *outer, rows, keys = bias.shape
    is_small = DType.FLOAT32.byte_size(prod(bias.shape)) <= builder.tuning.most_moved_bytes
    if keys % 4 and min(rows, keys) > 1 and is_small:
        padded = builder.empty((*outer, rows, round_up(keys, 4)), DType.FLOAT32)
        builder.write(padded.narrow(3, 0, keys), bias)  # the kernel hides what lies beyond
        bias, shape = padded, (*shape[:3], padded.shape[3])
    return builder.source(bias, shape, 3, _OWN_BINDINGS)


def _facts_and_bias(builder: Builder, cached: CacheUse, batches: int, heads: int) -> Chain:
    shape = batches, 1, heads, 1, 1 + cached.distances, 4
    _, _, head, _, quad, column = positions(shape)
    value = cached.facts(column, (heads, 1))
    if cached.bias is not None:  # looked up for every score, so it is worked out only once
        last = cached.bias.shape[1] - 1
        bias = builder.take(cached.bias, [head, clamp(quad - 1 - column, 0, last)])
        value = builder.compute(where(quad < 1, value, bias), DType.FLOAT32, shape, range(6))
    return builder.source(value, shape, 4, _OWN_BINDINGS)


def _cooperative_shader(features: Features) -> str:
    return "attention_cooperative" + ".conversions" * features.fragment_conversions


def _tiles(
    target: Target, rows: int, keys: int, widths: tuple[int, int], plain: bool
) -> list[AttentionTile]:
    """Best first. The larger ones reuse keys more, but would not fill the device with few rows."""
    # Without conversions, or with wider heads or hidden keys, a tall one runs out of registers.
    tall_fits = target.features.fragment_conversions and sum(widths) <= 128 and plain
    return [
        tile
        for tile in target.tuning.attention_tiles
        if keys >= tile.least_keys
        and rows // target.tuning.cores >= tile.least_rows_per_core
        and max(widths) <= tile.widest_head
        and (tile.queries == 1 or tall_fits)
    ]


def _cooperative_constants(
    tile: AttentionTile, features: Features, key_width: int, value_width: int
) -> dict[str, int] | None:
    assert features.fragment is not None
    m, n, k = astuple(features.fragment)
    size, rows = tile.subgroups * features.subgroup_size, tile.subgroups * tile.queries * m
    keys = tile.keys * max(n, k)
    key_pitch, value_pitch = round_up(key_width, k) // 8 + 1, round_up(value_width, n) // 8 + 1
    chunks = max(keys * (key_pitch + value_pitch) + rows * (keys // 8 + 1), rows * key_pitch)
    if 16 * chunks > features.max_shared_bytes or size > features.max_invocations:
        return None
    return {"GROUP_SIZE": size, "TILE_QUERIES": rows, "TILE_KEYS": keys, "DOWN": tile.queries}


def portable_tiling(
    target: Target, matrices: int, queries: int, key_width: int, value_width: int
) -> dict[str, int] | None:
    """The constants of the first tile that suits."""
    options = (
        _portable_constants(tile, target, ceil_div(key_width, 4), ceil_div(value_width, 4))
        for tile in target.tuning.portable_attention_tiles
        if value_width <= tile.widest_values
        and matrices * queries // target.tuning.cores >= tile.least_rows_per_core
        and (2 * queries > tile.queries or not tile.least_rows_per_core)
    )
    return next(filter(None, options), None)


def _portable_constants(
    tile: PortableAttentionTile, target: Target, key_quads: int, value_quads: int
) -> dict[str, int] | None:
    size, features = tile.workers_m * tile.workers_n, target.features
    quads = ceil_div(key_quads, ceil_div(key_quads, tile.depth // 4))  # in slices of equal size
    # Values take about as much room as keys.
    value_keys = gcd(tile.keys, max(power_of_two_below(tile.keys * quads // value_quads), 4))
    slots = max(quads, tile.keys // 4) * (tile.queries + 2)
    slots += max(quads * (tile.keys + 2), value_keys * value_quads)
    shared_bytes = 16 * slots + 4 * tile.queries * (tile.workers_n + 1)
    spare = tile.queries % tile.workers_m, tile.keys % (4 * tile.workers_n), tile.workers_m % 2
    if any(spare) or shared_bytes > features.max_shared_bytes or size > features.max_invocations:
        return None
    return {
        "GROUP_SIZE": size,
        "TILE_QUERIES": tile.queries,
        "TILE_KEYS": tile.keys,
        "TEAM": tile.workers_n,
        "SLICE": quads,
        "VALUE_KEYS": value_keys,
        "UNROLLED": unrolled_chunks(tile.depth, 4, target.tuning),
    }
