"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, broadcast_shapes, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.attention import flash_attention
from vkdelegate.kernels.rows import Normalization, normalize
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.matmul import matmul, product
from vkdelegate.ops.rearrangement import cat
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait

_MOST_SCORES = 1 << 25  # in float32, these fill the smallest binding


@operator("scaled_dot_product_attention", whole=True, traits=Trait.LAYER | Trait.MASK_FOURTH)
def attention(
    builder: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    empty_is_zero: bool = True,
) -> Tensor:
    require(dropout == 0, "dropout is random")
    require(
        all(each.is_float and each.rank >= 2 for each in (query, key, value)),
        "it takes matrices of floats",
    )
    require(
        query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2],
        "its operands' sizes disagree",
    )
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else float(scale)
    rank = max(query.rank, key.rank, value.rank)
    operands = [
        each.expand((1,) * (max(rank, 4) - each.rank) + each.shape) for each in (query, key, value)
    ]
    head_counts = [each.shape[-3] for each in operands]
    heads = head_counts[0] if grouped else broadcast_shapes((count,) for count in head_counts)[0]
    key_heads = math.lcm(*head_counts[1:])
    require(
        not heads or (key_heads and heads % key_heads == 0),
        "the key heads do not divide the query heads",
    )

    batch = broadcast_shapes(each.shape[:-3] for each in operands)
    shape = (*batch, heads, query.shape[-2], value.shape[-1])
    if not math.prod(shape) or not key.shape[-2]:
        return builder.compute(0, query.dtype, shape[-rank:])
    q, k, v = (
        _with_heads(builder, each, batch, count)
        for each, count in zip(operands, (heads, key_heads, key_heads))
    )
    if mask is not None and mask.storage.is_all_true:
        mask = None
    if mask is not None:
        scores = (heads, query.shape[-2], key.shape[-2])
        mask = builder.reshape(mask.expand((*batch, *scores)), (math.prod(batch), *scores))
    result = None
    if q.numel:
        bias = None if mask is None else _bias(mask.unexpanded(3))
        result = flash_attention(
            builder, q, k, v, bias, scale=scale, causal=causal, empty_is_zero=empty_is_zero
        )
    if result is None:
        result = _by_products(builder, q, k, v, mask, scale, causal, empty_is_zero)
    return as_tensor(builder, builder.reshape(result, shape[-rank:]), query.dtype)


@operator("fused::attention")
def written_out_attention(
    builder: Builder,
    weights: Tensor,
    value: Tensor,
    query: Tensor,
    keys: Tensor,
    scalings: Sequence[tuple[float, int]],
    biases: Sequence[tuple[Tensor, Tensor]],
    is_safe: bool,
    views: Sequence[tuple[Tensor, Tensor]],
    reductions: Sequence[tuple[Tensor, int]],
) -> Tensor:
    """`weights @ value`, where the weights are a softmax of `query @ keys`, scaled and biased.

    See compiler/rewrites/attention.py. A scaling is a number and its exponent, and a bias comes
    with the sum that it was added into.
    """
    if not (
        query.is_float
        and query.dtype is weights.dtype  # a bias may have widened the scores
        and all(bias.is_float for bias, _ in biases)
        and all(_same_batch(*pair) for pair in ((query, keys), (weights, value)))
        and keys.shape[-1] == weights.shape[-1]
        and all(0 < number < math.inf for number, _ in scalings)
        and all(dim in (-1, tensor.rank - 1) for tensor, dim in reductions)
        and all(_regroups(*pair) and _has_rows_of(pair[0], weights) for pair in views)
    ):
        return matmul(builder, weights, value)
    scale = math.prod(float(number) ** exponent for number, exponent in scalings)
    mask = None
    for bias, biased in biases:
        bias = bias.expand(biased.shape)
        if mask is not None:
            bias = builder.compute(
                builder.reshape(mask, bias.shape) + bias, DType.FLOAT32, order=range(bias.rank)
            )
        mask = bias
    batch = (weights if mask is None else mask).shape[:-2]
    query, keys, value = (
        builder.reshape(each, (*batch, *each.shape[-2:])) for each in (query, keys, value)
    )
    result = attention(
        builder, query, keys.transpose(), value, mask, 0, False, scale, False, is_safe
    )
    return builder.reshape(result, (*weights.shape[:-1], value.shape[-1]))


def _same_batch(left: Tensor, right: Tensor) -> bool:
    return left.rank == right.rank > 1 and left.shape[:-2] == right.shape[:-2]


def _regroups(made: Tensor, view: Tensor) -> bool:
    """Whether the view differs at most in how its batch is cut into dimensions."""
    is_whole = view.storage is made.storage and view.numel == made.numel
    is_dense = made.is_contiguous and view.is_contiguous
    return is_whole and is_dense and view.shape[-2:] == made.shape[-2:]


def _has_rows_of(tensor: Tensor, other: Tensor) -> bool:
    same_count = math.prod(tensor.shape[:-1]) == math.prod(other.shape[:-1])
    return same_count and tensor.shape[-2:-1] == other.shape[-2:-1]


def _with_heads(builder: Builder, x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """As [batch, head, position, width], with each head repeated as often as that takes."""
    *_, own, length, width = x.shape
    repeated = x.unsqueeze(-3).expand((*batch, own, heads // own, length, width))
    return builder.reshape(repeated, (math.prod(batch), heads, length, width))


def _bias(mask: Tensor) -> Expr:
    return where(mask, 0.0, -math.inf) if mask.dtype is DType.BOOL else mask


def _by_products(
    builder: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    empty_is_zero: bool,
) -> Tensor:
    """Takes the queries in blocks, or a large image's scores would need gigabytes."""
    batches, heads, queries, _ = query.shape
    key, value = (_with_heads(builder, each, (batches,), heads) for each in (key, value))
    block = max(_MOST_SCORES // (batches * heads * key.shape[2]), 1)
    kind = Normalization.SAFE_SOFTMAX if empty_is_zero else Normalization.SOFTMAX
    results = []
    for start in range(0, queries, block):
        count = min(block, queries - start)
        scores = product(builder, query.narrow(2, start, count), key.transpose()) * scale
        if mask is not None:
            bias = _bias(mask.narrow(-2, start, count))
            # A device need not add infinity correctly, but a score of NaN must survive its mask.
            is_hidden = call("equal", bias, -math.inf) & (scores < math.inf)
            scores = where(is_hidden, bias, scores + bias)
        if causal:
            is_visible = Position(key.shape[2]) <= Position(count, 0, 2) + start
            scores = where(is_visible, scores, -math.inf)
        results.append(product(builder, normalize(builder, scores, [3], kind), value))
    return cat(builder, results, 2)
