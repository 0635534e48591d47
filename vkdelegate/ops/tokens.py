"""Choosing a language model's next token. No model calls this: `generate` adds it to the graph."""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels import sampler
from vkdelegate.ops.arguments import require
from vkdelegate.ops.table import operator


@operator("generation::sample")
def sample(
    builder: Builder,
    logits: Tensor,
    seen: Tensor,
    settings: Tensor,
    cuts: sampler.Cuts = (True, True),
) -> Tensor:
    """A token for one row of logits, or for each of several.

    `seen` marks the tokens that are penalized, and `settings` are from `Settings.words`.
    `cuts` must allow all that those ask for.
    """
    require(
        logits.is_float and logits.rank in (1, 2) and logits.numel,
        "it takes one or more rows of logits",
    )
    *rows, vocabulary = logits.shape
    require(vocabulary <= sampler.MOST_TOKENS, f"a row has at most {sampler.MOST_TOKENS:,} logits")
    require(seen.dtype is DType.BOOL and seen.shape == logits.shape, "each logit needs a boolean")
    require(
        settings.dtype is DType.INT32 and settings.shape == (*rows, sampler.SETTING_WORDS),
        f"the settings must be {sampler.SETTING_WORDS} int32s for each row",
    )
    operands = (builder.contiguous(each) for each in (logits, seen, settings))
    logits, seen, settings = (each if rows else each.unsqueeze(0) for each in operands)
    return sampler.draw(builder, logits, seen, settings, cuts)
