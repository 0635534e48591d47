"""Transposes, gathers, scatters and sorting."""

from __future__ import annotations

import numpy as np

from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType


@case()
def transpose(s: Sketch) -> None:
    for x in (s.floats(2, 37, 70), s.floats(1, 259, 262)):
        s.expect(s.call("aten.permute", s.input(x), (0, 2, 1)), x.swapaxes(1, 2), tolerance=0)


@case(features={"max_groups": 7})
def grid_of_several_rows(s: Sketch) -> None:
    x = s.floats(4099)
    s.expect(s.call("aten.neg", s.input(x)), -x, tolerance=0)


@case()
def embedding(s: Sketch) -> None:
    table, rows = s.floats(50, 36), s.integers(0, 50, 3, 7)
    result = s.call("aten.embedding", s.weight(table), s.input(rows), -1, False, False)
    s.expect(result, table[rows], tolerance=0)


@case()
def bad_index(s: Sketch) -> None:
    table, rows = s.floats(50, 36), np.arange(30, 51).reshape(3, 7)
    result = s.call("aten.embedding", s.weight(table), s.input(rows), -1, False, False)
    s.expect(result, np.zeros((3, 7, 36)))
    s.refusal = "index"


@case()
def accumulating_scatter(s: Sketch) -> None:
    x, rows, added = s.floats(20, 12), s.integers(0, 20, 700), s.floats(700, 12)
    result = s.call("aten.index_add", s.input(x), 0, s.input(rows), s.input(added), 1)
    np.add.at(x, rows, added)
    s.expect(result, x)


@case()
def sorting(s: Sketch) -> None:
    x = s.integers(-500, 500, 2, 5003) / 4  # with ties, which must keep their order
    types = [DType.FLOAT32, DType.INT64]
    values, order = s.call_for_many("aten.sort.stable", s.input(x), True, 1, False, gives=types)
    s.expect(values, np.sort(x), tolerance=0)
    s.expect(order, np.argsort(x, kind="stable"))
