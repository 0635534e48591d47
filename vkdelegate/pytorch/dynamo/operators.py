"""Makes AOTAutograd, which traces for the CPU's kernels, leave the operators that export would."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional as F

from vkdelegate.ops import OPERATORS
from vkdelegate.pytorch.compat import keeping_whole

Tensor = torch.Tensor

_KEY_PADDING = 1  # the kind of mask whose shape is [batch, keys]


def keeping_ours() -> AbstractContextManager[Any]:
    """Attention, `linear`, dequantizers and the like stay whole in what is traced inside."""
    return keeping_whole(filter(None, map(_overload, OPERATORS)))


def _overload(name: str) -> Any:
    namespace, operator, overload, *_ = *name.split("."), "default"
    return getattr(getattr(getattr(torch.ops, namespace), operator, None), overload, None)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    query, key, value = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    if mask is not None:  # these kernels hide whatever is not 0
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    weights = None
    if need_weights:
        scores = query @ key.mT * (width // heads) ** -0.5
        weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
        mixed = weights @ value
        weights = weights.mean(1) if average_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    up, down, (mask, mask_type) = rest[11:13], rest[13:15], (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        options: dict[str, Any] = {"mask": mask, "mask_type": mask_type, "need_weights": False}
        return _attention(y, y, y, width, heads, *projections, **options)[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = F.linear(y, *up)
        return F.linear(F.gelu(y) if use_gelu else F.relu(y), *down)

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = block(F.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x


# The fused CPU kernels that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` choose.
DECOMPOSITIONS = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
