"""A small plain graph, with its inputs and the answers that it must give."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Graph, Node, Ref, Role, Value

Array: TypeAlias = NDArray[Any]

FLOAT_TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2


class Answer(NamedTuple):
    op: str
    expected: Array
    tolerance: float

    def mismatch(self, actual: Array) -> str:
        """In words, how `actual` is wrong. It is empty if that is right.

        An error counts against the element's own size, or against the usual size if that is larger.
        """
        found, expected = actual.astype(self.expected.dtype), self.expected
        is_right = found == expected
        if expected.dtype.kind == "f":
            sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
            usual = np.median(sizes[sizes > 0]) if sizes.any() else 1
            with np.errstate(invalid="ignore"):
                is_right |= np.abs(found - expected) <= self.tolerance * np.maximum(sizes, usual)
            is_right |= np.isnan(found) & np.isnan(expected)
        if is_right.all():
            return ""
        first = tuple(np.argwhere(~is_right)[0].tolist())
        return (
            f"{self.op} is wrong in {np.count_nonzero(~is_right):,} of {expected.size:,} places: "
            f"at {list(first)} it gives {found[first]:.7g}, not {expected[first]:.7g}"
        )


class Sketch:
    """Floats are given as float64, for exact answers, and reach the graph as float32.

    With `half`, the graph is what `precision="fp16"` exports, and with `fast` too, "fast".
    """

    def __init__(self, half: bool = False, fast: bool = False) -> None:
        self.half, self.fast = half, fast
        self.graph = Graph()
        self.data: dict[str, memoryview] = {}
        self.inputs: list[Array] = []
        self.answers: list[Answer] = []
        self.refusal = ""  # if the call must fail, part of the message
        self._random = np.random.default_rng(0)

    def floats(self, *shape: int, scale: float = 1.0) -> Array:
        """Normal numbers that the graph's precision holds exactly."""
        values = self._random.standard_normal(shape) * scale
        return values.astype(np.float16 if self.half else np.float32).astype(np.float64)

    def integers(self, low: int, high: int, *shape: int, dtype: type = np.int64) -> Array:
        return self._random.integers(low, high, shape).astype(dtype)

    def input(self, array: Array) -> Ref:
        self.inputs.append(_as_given(array))
        ref = self._declare(self.inputs[-1])
        self.graph.inputs.append(ref.index)
        return ref

    def weight(self, array: Array, stored: DType | None = None) -> Ref:
        data = array = _as_given(array)
        if self.half and array.dtype == np.float32 and array.ndim > 1:
            stored, data = DType.FLOAT16, array.astype(np.float16)
        elif stored is DType.INT4:
            nibbles = array.reshape(-1).view(np.uint8) & 15
            data = nibbles[::2] | nibbles[1::2] << 4
        key = str(len(self.data))
        self.data[key] = memoryview(data.tobytes())
        return self._declare(array, role=Role.CONSTANT, data_key=key, stored=stored)

    def call(self, op: str, *arguments: Argument, gives: DType = DType.FLOAT32) -> Ref:
        """`arguments` are all those of the operator's schema."""
        return self.call_for_many(op, *arguments, gives=[gives])[0]

    def call_for_many(self, op: str, *arguments: Argument, gives: list[DType]) -> list[Ref]:
        outputs = tuple(self.graph.add_value(Value(op, dtype)) for dtype in gives)
        self.graph.nodes.append(Node(op, arguments, outputs, half=self.half, fast=self.fast))
        return list(map(Ref, outputs))

    def expect(self, result: Ref, expected: Array, tolerance: float | None = None) -> None:
        values = self.graph.values
        value = values[result.index] = replace(values[result.index], shape=np.shape(expected))
        if tolerance is None:
            is_half = self.half or value.dtype is DType.FLOAT16
            tolerance = HALF_TOLERANCE if is_half else FLOAT_TOLERANCE
        wide = np.asarray(expected, np.float64 if value.dtype.is_float else np.int64)
        self.graph.outputs.append(result.index)
        self.answers.append(Answer(value.name, wide, tolerance))

    def _declare(self, array: Array, **fields: Any) -> Ref:
        name, dtype = f"v{len(self.graph.values)}", DType[array.dtype.name.upper()]
        return Ref(self.graph.add_value(Value(name, dtype, array.shape, **fields)))


def _as_given(array: Array) -> Array:
    return np.ascontiguousarray(array, np.float32 if array.dtype == np.float64 else None)
