"""Pads texts to a few lengths, since each new length must be planned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils import _pytree as pytree

from vkdelegate.api.comparison import difference
from vkdelegate.api.encoding import MASK, TOKENS, padded_lengths
from vkdelegate.huggingface.hub.samples import Inputs

Forward = Callable[..., dict[str, Any]]

_ROUNDING = 1e-5  # all that longer sums of zeros may change


@dataclass(frozen=True)
class Padding:
    token: int
    lengths: list[int]
    token_axes: list[list[int]]  # of each result

    def call(self, forward: Forward, inputs: Inputs) -> dict[str, Any]:
        length = inputs[TOKENS].shape[1]
        extra = next((each for each in self.lengths if each >= length), length) - length
        padded = {
            name: pad(values, (0, extra), value=self.token if name == TOKENS else 0)
            for name, values in inputs.items()
        }
        results, structure = pytree.tree_flatten(forward(**padded))
        for index, axes in enumerate(self.token_axes):
            for axis in axes:
                results[index] = results[index].narrow(axis, 0, length).contiguous()
        return pytree.tree_unflatten(results, structure)  # type: ignore[no-any-return]


def exact_padding(
    forward: Forward, samples: list[Inputs], token: int, longest: int
) -> Padding | None:
    """None if padding changes any result: convolutions and pooling may see past a mask."""
    if MASK not in samples[0] or TOKENS not in samples[0]:
        return None
    expected = [pytree.tree_leaves(forward(**each)) for each in samples]
    lengths = [each[TOKENS].shape[1] for each in samples]
    if all(length in padded_lengths(longest) for length in lengths):
        return None  # nothing would be tried
    axes = [
        [axis for axis in range(same[0].dim()) if [each.shape[axis] for each in same] == lengths]
        for same in zip(*expected)
    ]
    padding = Padding(token, padded_lengths(longest), axes)
    for inputs, results in zip(samples, expected):
        found = pytree.tree_leaves(padding.call(forward, inputs))
        if max(map(_difference, found, results)) > _ROUNDING:
            return None
    return padding


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    return difference(found.numpy(), expected.numpy())
