"""Corrects torch's shape rules while it traces. Where torch is right, these change nothing."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import _meta_registrations
from torch._decomp import decompositions

_one_layer_lstm: Any = decompositions.one_layer_lstm


@contextmanager
def repaired_shapes() -> Iterator[None]:
    """torch 2.11 gives an LSTM's last states a dimension too many. It also asks whether a pooling's
    stride divides the image, and then holds a dynamic size to the example's answer."""
    with (
        patch.object(decompositions, "one_layer_lstm", _lstm_layer),
        patch.object(_meta_registrations, "div_rtn", operator.floordiv, create=True),
    ):
        yield


def _lstm_layer(sequence: Any, first: Any, *options: Any, **named: Any) -> Any:
    output, last = _one_layer_lstm(sequence, first, *options, **named)
    return output, tuple(new.reshape(old.shape) for new, old in zip(last, first))
