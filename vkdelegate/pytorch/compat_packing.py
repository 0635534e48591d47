"""Lets `pack_padded_sequence` be traced, which torch cannot do. See compat.py.

A packed sequence stays padded, with its lengths beside it, and the layers stop at those.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from vkdelegate.backend.recurrent import recur_to_lengths
from vkdelegate.pytorch.compat import _patched

_LONGEST = -1  # in place of the longest sequence's length, which `total_length` may replace


class _Packed:
    """Stands for both `data` and `batch_sizes`. It is no tensor, so a model cannot misread it."""

    device = torch.device("cpu")

    def __init__(self, padded: Tensor, lengths: Tensor, longest: int) -> None:
        self.padded, self.lengths, self.longest = padded, lengths, longest


class _BatchSizes(_Packed):
    def size(self, dim: int) -> int:
        return _LONGEST


@contextmanager
def keeping_sequences_padded() -> Iterator[None]:
    """The layers are left alone until something is packed."""
    with ExitStack() as stack:

        def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[_Packed, _BatchSizes]:
            layers = (f"torch.nn.{name}.forward" for name in ("LSTM", "GRU", "RNN"))
            stack.enter_context(_patched(dict.fromkeys(layers, _taking_packed)))
            x = x.transpose(0, 1) if batch_first else x
            shortest, longest = (list[Any](lengths.aminmax())[at].item() for at in (0, 1))
            for holds in shortest >= 1, longest >= 1, longest <= x.shape[0]:
                torch._check(holds)
            return _Packed(x, lengths, longest), _BatchSizes(x, lengths, longest)

        packing: dict[str, Any] = {
            "torch._VF._pack_padded_sequence": lambda _: pack,
            "torch._VF._pad_packed_sequence": lambda original: partial(_pad, original),
        }
        stack.enter_context(_patched(packing))
        yield


def _taking_packed(forward: Any) -> Any:
    def run(layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        is_packed = isinstance(input, PackedSequence) and isinstance(input.data, _Packed)
        return _run_layer(layer, input, hx) if is_packed else forward(layer, input, hx)

    return run


def _run_layer(layer: Any, sequence: Any, given: Any) -> tuple[PackedSequence, Any]:
    if layer.training and layer.dropout and layer.num_layers > 1:
        raise RuntimeError("Dropout between layers is random when training.")
    packed, count = sequence.data, layer.num_layers * (1 + layer.bidirectional)
    x, is_lstm = packed.padded, isinstance(layer, nn.LSTM)
    if given is None:
        widths = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: 1 + is_lstm]
        states = [x.new_zeros(count, x.shape[1], width) for width in widths]
    else:
        given = layer.permute_hidden(given, sequence.sorted_indices)
        states = list(given) if is_lstm else [given]
    layer._update_flat_weights()
    options = layer.mode.lower(), layer.bias, layer.num_layers, layer.bidirectional
    output, hidden, cell = recur_to_lengths(
        x, packed.lengths, states, layer._flat_weights, *options
    )
    last = layer.permute_hidden((hidden, cell) if is_lstm else hidden, sequence.unsorted_indices)
    return sequence._replace(data=_Packed(output, packed.lengths, packed.longest)), last


def _pad(
    original: Any, packed: Any, sizes: Any, batch_first: bool, filler: float, length: int
) -> tuple[Tensor, Tensor]:
    if not isinstance(packed, _Packed):
        result: tuple[Tensor, Tensor] = original(packed, sizes, batch_first, filler, length)
        return result
    x, lengths = packed.padded, packed.lengths
    is_inside = torch.arange(x.shape[0], device=x.device)[:, None] < lengths.to(x.device)
    x = x.masked_fill(~is_inside[(..., *[None] * (x.dim() - 2))], filler)
    if isinstance(length, int) and length == _LONGEST:
        x = x.narrow(0, 0, packed.longest)
    else:
        torch._check(packed.longest <= length)
        x = nn.functional.pad(x, (0, 0) * (x.dim() - 1) + (0, length - x.shape[0]), value=filler)
    return x.transpose(0, 1) if batch_first else x, lengths
