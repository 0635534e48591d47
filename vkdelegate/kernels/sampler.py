"""Draws a token from each row of logits. Settings are data, so few executables serve them all."""

from __future__ import annotations

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, Tensor, ceil_div
from vkdelegate.kernels.launch import group_size

# These follow glsl/sampler.comp.
SETTING_WORDS, _UNIFORM = 8, 5
_DIGITS = 4
_PASSES = ("count",) * _DIGITS + ("weigh",) * _DIGITS + ("sum",)
_STAGES = ("count", "weigh", "sum")
_BINS, _COPIES, _HEADER_WORDS = 256, 4, 64
_MOST_GROUPS = _BINS // 2
_SPACING = BINDING_ALIGNMENT // 8  # between drawn tokens, which gives each a binding of its own

MOST_TOKENS = 1 << 22  # an invocation holds its share of them in registers
_LARGEST = 2.0**126  # both it and its reciprocal are normal floats

Cuts = tuple[bool, bool]  # whether there may be a top-k, and a top-p


class Settings(NamedTuple):
    """They mean what they do in transformers. A temperature of 0 takes the likeliest token."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def cuts(self) -> Cuts:
        return bool(self.top_k), self.top_p < 1 or not self.temperature

    def words(self, uniform: float = 0.0) -> NDArray[np.int32]:
        """What the shader reads."""
        words = np.zeros(SETTING_WORDS, np.uint32)
        floats = words.view(np.float32)
        floats[0] = _within_range(math.log2(math.e) / (self.temperature or 1))
        words[1] = min(self.top_k, MOST_TOKENS)
        # Just short of top_p, since a token that starts right there is not needed.
        words[2] = max(math.ceil(self.top_p * 2**32) - 1, 0) if self.temperature else 0
        floats[3] = math.log2(self.min_p) if self.min_p else -_LARGEST
        floats[4] = _within_range(self.repetition_penalty)
        set_uniform(words.view(np.int32), uniform)
        return words.view(np.int32)


def _within_range(factor: float) -> float:
    return min(max(factor, 1 / _LARGEST), _LARGEST)


def set_uniform(words: NDArray[np.int32], uniform: float) -> None:
    """Chooses the token at this fraction, from 0 to below 1, of the probability that is kept."""
    words.view(np.uint32)[_UNIFORM] = int(uniform * 2**32)


def draw(builder: Builder, logits: Tensor, seen: Tensor, settings: Tensor, cuts: Cuts) -> Tensor:
    """Each row's token, or -1 if its highest logit is not finite. All three are dense matrices."""
    rows, vocabulary = logits.shape
    # A row's work fills whole units of a binding's alignment, so rows do not wait for each other.
    work = builder.empty((rows, _HEADER_WORDS + len(_PASSES) * _COPIES * _BINS * 2), DType.INT32)
    builder.write(work.narrow(1, 0, SETTING_WORDS), settings)
    builder.write(work.narrow(1, SETTING_WORDS, work.shape[1] - SETTING_WORDS), 0)

    size = group_size(builder.features, _BINS)
    inputs = [{"logits": logits.select(0, row), "seen": seen.select(0, row)} for row in range(rows)]
    tokens_each = ceil_div(vocabulary, size * _MOST_GROUPS)
    constants = {"GROUP_SIZE": size, "TOKENS_EACH": tokens_each}
    for (number, stage), row in product(enumerate(_PASSES), range(rows)):
        if number % _DIGITS and not cuts[number // _DIGITS]:
            continue  # it would return at once
        step = Step(
            "sampler",
            ceil_div(vocabulary, size * tokens_each),
            constants | {"STAGE": _STAGES.index(stage)},
            pushed(tokens=vocabulary, pass_number=number),
            inputs=inputs[row],
            outputs={"work": work.select(0, row)},
            variant=stage,
        )
        builder.add(step)

    tokens = builder.empty((rows, _SPACING if rows > 1 else 1), DType.INT64).narrow(1, 0, 1)
    for row in range(rows):
        step = Step(
            "sampler.draw",
            1,
            constants,
            pushed(tokens=vocabulary, pass_number=len(_PASSES)),
            inputs=inputs[row] | {"work": work.select(0, row)},
            sink=sink_into(tokens.select(0, row), 0, is_float=False),
        )
        builder.add(step)
    return tokens.select(1, 0)
