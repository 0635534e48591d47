"""Attention with a cache of keys and values."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import cached_attention
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_LONGEST_CONTEXT = 1 << 23  # positions reach the shader as floats


@operator(
    "vkdelegate::attend", traits=Trait.MOVES | Trait.LAYER | Trait.TAKES_INDICES | Trait.TAKES_SIZES
)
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
    require(
        all(each is None for each in (softcap, sinks, bias, slots)),
        "capped scores, sinks, a bias and slots have no kernel",
    )
    require(
        query.rank == 4 and cache.rank == 5 and query.numel and cache.numel,
        "it takes [batch, head, position, width], and a cache of five dimensions",
    )
    (batches, heads, queries, width), (_, key_heads, _, capacity, _) = query.shape, cache.shape
    require(
        key.shape == value.shape == (batches, key_heads, queries, width)
        and cache.shape == (batches, key_heads, 2, capacity, width)
        and heads % key_heads == 0
        and all(each.is_float for each in (query, key, value, cache)),
        "its operands' sizes or types disagree",
    )
    require(start.numel == 1 and start.dtype is DType.INT64, "the start must be one int64")
    require(
        width % 4 == 0 and width <= cached_attention.WIDEST_HEAD,
        f"the width of a head must be a multiple of 4 up to {cached_attention.WIDEST_HEAD}",
    )
    require(queries <= capacity <= _LONGEST_CONTEXT, f"{queries} tokens do not fit in {capacity}")
    require(window is None or window > 0, "the window must hold at least one token")
    cache = builder.contiguous(builder.overwritable(cache))
    stored = cache
    if cache.dtype is DType.FLOAT16 and key.dtype is not DType.FLOAT16:  # by precision="fp16"
        cache.storage.narrow()
        stored = Tensor(cache.storage, DType.FLOAT32, cache.shape, cache.strides, cache.offset)
    result = cached_attention.attend(
        builder, query, key, value, stored, start.restride((), ()), float(scale), window or capacity
    )
    return cache, as_tensor(builder, result, query.dtype)
