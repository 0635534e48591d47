"""Rotary embeddings and attention. Their operands are [batch, position, head, width]."""

from __future__ import annotations

from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Ref, Value
from vkdelegate.importer.rules import Site, require, rule
from vkdelegate.importer.sizes import rows
from vkdelegate.importer.writer import Writer


@rule("et_vk.apply_rotary_emb")
def _rotate_neighbours(site: Site, query: Ref, key: Ref, cos: Ref, sin: Ref) -> tuple[Ref, ...]:
    writer = site.writer
    if len(site.shapes[2]) == 2:  # the same angles for every head
        cos, sin = writer.aten("unsqueeze", cos, 1), writer.aten("unsqueeze", sin, 1)
    return tuple(_rotate_pairs(writer, x, 4, cos, sin) for x in (query, key))


@rule("et_vk.apply_rotary_emb_interleaved")
def _rotate_interleaved(site: Site, x: Ref, angles: Ref) -> Ref:
    writer = site.writer
    table = writer.aten("view", angles, (writer.size(x, 1), writer.size(x, 2)))
    return _rotate_pairs(writer, x, 3, *_evens_and_odds(writer, table))


def _evens_and_odds(writer: Writer, x: Ref) -> list[Ref]:
    return [writer.aten("slice.Tensor", x, -1, start, None, 2) for start in (0, 1)]


def _rotate_pairs(writer: Writer, x: Ref, rank: int, cos: Ref, sin: Ref) -> Ref:
    real, imaginary = _evens_and_odds(writer, x)
    parts = (
        _weighted_sum(writer, real, cos, imaginary, sin, -1),
        _weighted_sum(writer, real, sin, imaginary, cos, 1),
    )
    pairs = writer.aten("cat", tuple(writer.aten("unsqueeze", part, -1) for part in parts), -1)
    result = writer.aten("view", pairs, tuple(writer.size(x, dim) for dim in range(rank)))
    return writer.cast(result, writer.value(x).dtype)


@rule("et_vk.apply_rotary_emb_hf")
def _rotate_halves(
    site: Site, query: Ref, key: Ref, cos: Ref, sin: Ref, start: Any
) -> tuple[Ref, ...]:
    writer, width = site.writer, site.shapes[2][-1]
    cos, sin = (
        writer.aten("unsqueeze", rows(writer, table, 0, start or 0, writer.size(query, 1)), 1)
        for table in (cos, sin)
    )

    low, high = (0, width // 2), (width // 2, width)

    def columns(x: Ref, span: tuple[int, int | None]) -> Ref:
        return writer.aten("slice.Tensor", x, -1, *span, 1)

    def half(x: Ref, own: tuple[int, int], other: tuple[int, int], sign: int) -> Ref:
        terms = columns(x, own), columns(cos, own), columns(x, other), columns(sin, own)
        return writer.cast(_weighted_sum(writer, *terms, sign), writer.value(x).dtype)

    def rotate(x: Ref) -> Ref:
        parts = half(x, low, high, -1), half(x, high, low, 1), columns(x, (width, None))
        return writer.aten("cat", parts, -1)

    return rotate(query), rotate(key)


def _weighted_sum(writer: Writer, a: Ref, a_weight: Ref, b: Ref, b_weight: Ref, sign: int) -> Ref:
    first, second = (
        writer.aten("mul.Tensor", writer.cast(x, DType.FLOAT32), weight)
        for x, weight in ((a, a_weight), (b, b_weight))
    )
    return writer.aten("add.Tensor", first, second, sign)


@rule("et_vk.sdpa")
def _attention(
    site: Site, query: Ref, key: Ref, value: Ref, mask: Ref | None, scale: float | None
) -> Ref:
    """This one's operands are [batch, head, position, width]."""
    arguments = query, key, value, mask, 0.0, False, scale, False
    return site.writer.aten("scaled_dot_product_attention", *arguments)


@rule("llama.sdpa_with_kv_cache", "sdpa_with_kv_cache")
def _cached_attention(
    site: Site,
    query: Ref,
    key: Ref,
    value: Ref,
    key_cache: Ref,
    value_cache: Ref,
    start: Any,
    length: object,
    mask: Ref | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Ref:
    """The two caches become one piece of state, which starts empty."""
    writer = site.writer
    require(site, causal and mask is None and not dropout, "unless it is causal, with no mask")
    is_held = all(writer.value(cache).data_key for cache in (key_cache, value_cache))
    require(site, is_held, "with caches that are inputs of the model")
    batches, capacity, heads, width = site.shapes[3]
    dtype, stored = writer.value(key_cache).dtype, writer.value(key_cache).stored
    cache = writer.state(Value("", dtype, (batches, heads, 2, capacity, width), stored=stored))
    if not writer.is_tensor(start):
        start = writer.aten("scalar_tensor", start, DType.INT64, dtype=DType.INT64)
    operands = [writer.aten("transpose.int", x, 1, 2) for x in (query, key, value)]
    arguments = *operands, cache, start, width**-0.5 if scale is None else float(scale), None
    filled, result = writer.calls("vkdelegate.attend", arguments, [dtype, site.types[0]])
    writer.update(cache, filled)
    return result
