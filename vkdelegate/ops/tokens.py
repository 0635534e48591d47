"""Choosing a language model's next token. No model calls this: `generate` adds it to the graph."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import sampler
from vkdelegate.ops.arguments import require
from vkdelegate.ops.table import operator


@operator("generation::sample")
def sample(builder: Builder, logits: Tensor, seen: Tensor, settings: Tensor) -> Tensor:
    """`seen` marks the tokens that are penalized, and `settings` are from `Settings.words`."""
    require(
        logits.is_float and logits.rank == 1 and 0 < logits.numel <= sampler.MOST_TOKENS,
        f"it takes one row of 1 to {sampler.MOST_TOKENS:,} logits",
    )
    require(seen.dtype is DType.BOOL and seen.shape == logits.shape, "each logit needs a boolean")
    require(
        settings.dtype is DType.INT32 and settings.shape == (sampler.SETTING_WORDS,),
        f"the settings must be {sampler.SETTING_WORDS} int32s",
    )
    return sampler.draw(builder, builder.contiguous(logits), builder.contiguous(seen), settings)
