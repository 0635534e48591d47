"""How far a result is from the expected one, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph

_MASKED = 1e30  # beyond this a number stands for infinity, and says nothing about the scale


def default_tolerance(graphs: Iterable[Graph]) -> float:
    """What rounding alone explains, given the narrowest float that the graphs use."""
    types = set()
    for graph in graphs:
        types |= {value.dtype for value in graph.values}
        types |= {DType.FLOAT16 for node in graph.nodes if node.half}
        # Rounding to int8 keeps about as many digits as bfloat16 does.
        types |= {DType.BFLOAT16 for node in graph.nodes if node.fast}
    return 5e-2 if DType.BFLOAT16 in types else 2e-2 if DType.FLOAT16 in types else 1e-4


def difference(actual: Any, expected: Any) -> float:
    """The largest error, as a share of the largest expected magnitude.

    It is infinite if shapes, integers, infinities or NaNs differ.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind == "c":
        actual, expected = (np.stack([each.real, each.imag]) for each in (actual, expected))
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual, expected = actual[finite].astype("float64"), expected[finite].astype("float64")
    if not np.isfinite(actual).all():
        return math.inf
    sizes = np.abs(expected)
    scale = sizes.max(initial=0, where=sizes < _MASKED) or 1
    return float((np.abs(actual - expected) / np.maximum(sizes, scale)).max(initial=0))
