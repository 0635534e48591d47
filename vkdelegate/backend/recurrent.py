"""Recurrent layers over sequences of different lengths. The body defines the operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


@torch.library.custom_op("vkdelegate::recur_to_lengths", mutates_args=())
def recur_to_lengths(
    x: Tensor,
    lengths: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    kind: str,
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the last hidden state and the last cell state, or else the hidden one again.

    Args:
        x: [time, batch, features]. Outputs beyond a sequence's length mean nothing.
        kind: ATen's name of the layer: "lstm", "gru", "rnn_tanh" or "rnn_relu".
    """
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    first = [state[:, packed.sorted_indices] for state in states]
    options = weights, has_biases, layers, 0.0, False, bidirectional
    data, *last = getattr(torch, kind)(*packed[:2], first if kind == "lstm" else first[0], *options)
    output, _ = pad_packed_sequence(packed._replace(data=data), total_length=len(x))
    return output, last[0][:, packed.unsorted_indices], last[-1][:, packed.unsorted_indices]


@recur_to_lengths.register_fake
def _(x: Tensor, lengths: Tensor, states: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    shape = *x.shape[:2], states[0].shape[2] * (1 + options[-1])
    return tuple(x.new_empty(each) for each in (shape, states[0].shape, states[-1].shape))
